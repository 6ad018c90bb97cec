"""The programs to try. A new one is a file here and a name below."""

from catalog import (
    axolotl,
    composer,
    deepspeed_chat,
    diffusers,
    ignite,
    keras,
    litgpt,
    llama_factory,
    minillm,
    ms_swift,
    nanogpt,
    open_clip,
    openrlhf,
    pytorch_examples,
    ray_train,
    timm,
    torchtune,
    trl,
    ultralytics,
)

_LANGUAGE_MODELS = (trl, llama_factory, litgpt, composer, ms_swift, torchtune, axolotl, openrlhf)
_OTHERS = (ray_train, keras, ignite, open_clip, ultralytics)
_ON_PYPI = _LANGUAGE_MODELS + _OTHERS
_FROM_CHECKOUTS = (nanogpt, deepspeed_chat, minillm, pytorch_examples, timm, diffusers)

PROGRAMS = {
    program.name: program for module in _ON_PYPI + _FROM_CHECKOUTS for program in module.PROGRAMS
}
