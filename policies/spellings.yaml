# How programs in general spell their knobs. A pattern must match a whole name, or the end of a
# dotted one, in lower case and with `_` for `-`. The first that matches decides: earlier ones are
# preferred, and one that starts with `!` rules the name out.
spellings:
  precision:
    # What is stored, printed or served is not what the model trains in.
    - '!(.*[._])?(cache|kv|save|export|output|storage|data|dataset|input|image|features?|vllm)[._](.*[._])?(dtype|precision)'
    - '!(.*[._])?(print|log|logging|logger|metrics?|display|decimal|round)([._].*)?'
    - '(mixed_)?precision'
    - '((torch|model|amp|param|train)_)?dtype'
    - '\w*(precision\w*|dtype|data_type)'
    - 'amp(_type|_mode)?|autocast'
  precision_values:
    - [fp16, bf16, fp32]
    - [float16, bfloat16, float32]
    - [torch.float16, torch.bfloat16, torch.float32]
    - [16-mixed, bf16-mixed, 32-true]
    - [16-true, bf16-true, 32-true]
    - ['16', bf16, '32']
    - [amp_fp16, amp_bf16, fp32]
    - [amp, amp_bf16, fp32]
    - [pure_fp16, pure_bf16, fp32]
    - [half, bfloat16, float]
    - [f16, bf16, f32]
  # The bf16 switches are these, with bf16 for fp16 and half, and bfloat16 for float16.
  fp16_switch:
    - '!(export|save|cache|data|dataset|onnx)\..*'
    - '(fp16|float16)(\.enabled|_full_eval|_lm_cross_entropy|_enabled?|_training)?'
    - '(use|enable|pure|amp|\w*model|\w*teacher|\w*student|train|load)(_in)?_(fp16|float16|half)'
    - 'half(_precision)?'
  micro_batch:
    - &not_training '!(.*[._])?(eval|evaluation|val|valid|validation|dev|test|infer|inference|predict|generation|rollout|tokenizer|preprocessing)([._].*)?'
    - '(per_device|per_gpu)_train_batch_size'
    - '\w*micro_?(train_)?(batch|bs)(_size)?(_per_(gpu|device))?'
    - '(per_device|per_gpu|device|local)_(batch_size|bs)'
    - '(train_)?(batch_size|samples)_per_(gpu|device|rank)'
  batch: [*not_training, 'train_(batch_size|bs)', 'batch(_?size)?', 'bs|bsz']
  accumulation:
    - *not_training
    - '(n_|num_)?(grad|gradient)s?_?acc(um|umulate|umulation)?(_(steps?|iters?|every|factor|freq))?'
    - '(n_|num_)?(acc|accum|accumulate|accumulation)_(steps?|iters?|freq|grad|grad_batches|gradients)'
    - 'accum|accumulate|accumulation|update_freq'
  global_batch: [*not_training, '(global|total|effective)_(train_)?(batch(_size)?|bs)']
  loader_workers: ['((data_?)?loader_)?(num_|n_)?workers']
  padding_side: ['\w*pad(ding)?_side']
  find_unused_parameters: ['\w*find_unused_param\w*']
  port: ['(master|dist|main_process)_port']
  resume:
    - &not_the_model '!\w*(wandb|mlflow|comet|neptune|logg|track|tokenizer|data|vocab|teacher|ema|eval|test|scheduler)\w*\..*'
    - resume_from_checkpoint
    - '(resume|restore|continue)(_from)?(_(checkpoint|ckpt|training|state))?(_(path|file|dir|folder))?|restart_(from|path|file|dir)'
    - 'auto_?resume'
    - 'load(_from)?(_(checkpoint|ckpt|state))?(_(path|dir))?'
  maybe_resume: [*not_the_model, '(from_|init_|start_)?(checkpoint|ckpt)(_(path|file))?', restart]
  resume_mode: [*not_the_model, init_from, '(run_|train_)?mode']
  start_epoch:
    - '(start(ing)?|first|begin|init(ial)?|resume|last|cur(rent)?|from)_?(epoch|iter|iteration|step)'
    - '(epoch|iter|step)_?(start|begin|count)'
  output: ['(output|out|save|work|checkpoint|ckpt)_?(dir|folder)', 'save|output|out']
  model: ['(pretrained_)?model(_name)?(_or)?(_path|_dir)?', base_model]
  tokenizer: ['tokenizer(_name)?(_or)?([._](path|dir))?']
  batch_losses:
    - '(cached)?(multiplenegatives\w*|gistembed)loss'
    - '(batch(all|hard|semihard)\w*triplet|megabatchmargin|cosent|angle|contrastivetension\w*negatives)\w*'
    - '(distill)?(clip|siglip|coca)(loss|model)|\w*(infonce|ntxent|supcon|barlowtwins|vicreg)\w*'
  step_folders:
    - '(tmp-)?(checkpoint|ckpt|chkpt|state|save|snapshot)[-_]?\d+'
    - '(\w+[-_])?(global_)?(step|iter|iteration|epoch|update)s?[-_=]?\d+'
    - 'ep\d+-ba\d+'
  not_checkpoints: ['(.*[^a-z])?(best|ema|swa)([^a-z].*)?']
