"""The libraries that training jobs use, and whose code a file is."""

from trainwright.explain.patterns import lazy

TRACKERS = {
    "accelerate": "huggingface/accelerate",
    "apex": "NVIDIA/apex",
    "axolotl": "axolotl-ai-cloud/axolotl",
    "bitsandbytes": "bitsandbytes-foundation/bitsandbytes",
    "colossalai": "hpcaitech/ColossalAI",
    "composer": "mosaicml/composer",
    "datasets": "huggingface/datasets",
    "deepspeed": "deepspeedai/DeepSpeed",
    "diffusers": "huggingface/diffusers",
    "fairseq": "facebookresearch/fairseq",
    "flash_attn": "Dao-AILab/flash-attention",
    "flashinfer": "flashinfer-ai/flashinfer",
    "huggingface_hub": "huggingface/huggingface_hub",
    "liger_kernel": "linkedin/Liger-Kernel",
    "lightning": "Lightning-AI/pytorch-lightning",
    "llamafactory": "hiyouga/LLaMA-Factory",
    "megatron": "NVIDIA/Megatron-LM",
    "mmengine": "open-mmlab/mmengine",
    "nemo": "NVIDIA/NeMo",
    "numpy": "numpy/numpy",
    "openrlhf": "OpenRLHF/OpenRLHF",
    "peft": "huggingface/peft",
    "pyarrow": "apache/arrow",
    "pytorch_lightning": "Lightning-AI/pytorch-lightning",
    "ray": "ray-project/ray",
    "safetensors": "huggingface/safetensors",
    "sentence_transformers": "UKPLab/sentence-transformers",
    "sglang": "sgl-project/sglang",
    "streaming": "mosaicml/streaming",
    "swift": "modelscope/ms-swift",
    "tensordict": "pytorch/tensordict",
    "timm": "huggingface/pytorch-image-models",
    "tokenizers": "huggingface/tokenizers",
    "torch": "pytorch/pytorch",
    "torchao": "pytorch/ao",
    "torchtitan": "pytorch/torchtitan",
    "torchtune": "pytorch/torchtune",
    "torchvision": "pytorch/vision",
    "transformer_engine": "NVIDIA/TransformerEngine",
    "transformers": "huggingface/transformers",
    "triton": "triton-lang/triton",
    "trl": "huggingface/trl",
    "unsloth": "unslothai/unsloth",
    "verl": "volcengine/verl",
    "vllm": "vllm-project/vllm",
    "xformers": "facebookresearch/xformers",
    "xtuner": "InternLM/xtuner",
}

_INSTALLED = lazy(r"(?:site|dist)-packages/(\w+)")
_CHECKED_OUT = TRACKERS.keys() - {"datasets", "ray", "streaming"}  # These name other folders too.
_OF_ITS_USERS = {"example", "examples", "recipe", "recipes", "scripts"}


def library_of(file: str) -> str:
    """The package that holds a file, installed or in a clone of a known one; "" for the job's."""
    path = file.replace("\\", "/")
    if installed := _INSTALLED.search(path):
        return installed[1]
    for folder in reversed(path.split("/")[:-1]):
        if folder in _OF_ITS_USERS:
            break
        if folder in _CHECKED_OUT:
            return folder
    return ""
