"""The unconditional training script, from a checkout of huggingface/diffusers on GitHub."""

from program import EPOCHS, Program
from venvs import Install

from catalog.timm import BATCH_SIZE, MAKE_IMAGES

_UNET = """\
{
  "sample_size": 8, "layers_per_block": 1, "block_out_channels": [8, 8], "norm_num_groups": 4,
  "down_block_types": ["DownBlock2D", "DownBlock2D"], "up_block_types": ["UpBlock2D", "UpBlock2D"]
}
"""

PROGRAMS = [
    Program(
        name="diffusers",
        install=Install(
            "diffusers-checkout",
            packages=("diffusers==0.44.0", "accelerate", "datasets", "tensorboard"),
            without_dependencies=("torchvision==0.29.1",),
            shims=("torchvision_in_python", "seeded"),
        ),
        from_checkout=("examples/unconditional_image_generation/train_unconditional.py",),
        files={"make_images.py": MAKE_IMAGES, "unet/config.json": _UNET},
        prepare=("python make_images.py",),
        command=f"""
            python train_unconditional.py --train_data_dir data/train --resolution 8 --random_flip
            --model_config_name_or_path unet --train_batch_size {BATCH_SIZE} --use_ema
            --num_epochs {EPOCHS} --lr_warmup_steps 2 --ddpm_num_inference_steps 2
            --eval_batch_size 2 --output_dir out
        """,
        weights=("out/unet/diffusion_pytorch_model.safetensors",),
        resumes=False,
        variables={"SEEDED": "1"},
    )
]
