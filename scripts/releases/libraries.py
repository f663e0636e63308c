"""Which releases of which libraries are read, and how much of each."""

from typing import NamedTuple


class Library(NamedTuple):
    project: str
    since: str  # With three parts, every patch is read.
    unread: str = "$^"  # Paths within the package.
    package: str = ""  # If it is not the project's name.
    # Lists of names that are looked up at run time: a title, the files, and the entries.
    registries: tuple[tuple[str, str, str], ...] = ()
    # The rest keep a table small. Of a module, only names that another module imports are kept.
    modules: str = ".*"  # Those of which any are kept.
    whole: str = "$^"  # Those of which all are kept.
    listed: str = "$^"  # Those whose names a registry has.
    central: str = "$^"  # The classes and functions of which all members are kept.
    has_members: bool = False  # Whether the public ones of all that a package offers are kept.


_KEPT_MODELS = "auto|bert|bloom|clip|gpt2|llama|mistral|qwen2|qwen2_vl|qwen2_5_vl|t5"
_SHALLOW = r"\w+(\.\w+){0,2}"
LIBRARIES = (
    Library(
        "accelerate",
        "0.5",
        "commands|test_utils",
        central="Accelerator|AcceleratorState|PartialState|GradientState",
        has_members=True,
    ),
    Library("bitsandbytes", "0.35", whole=r"\w+\.functional", has_members=True),
    Library("datasets", "1.5", "commands", central="(Iterable)?Dataset(Dict)?|load_dataset"),
    Library(
        "deepspeed",
        "0.5.0",
        r"inference/v2|ops/op_builder/\w+/|autotuning|ops/csrc",
        modules=r"(?!.*\.(inference|module_inject|model_impl\w+|compile|nvme|op_builder|\w*sparse)).*",
        central=r"DeepSpeed(Engine|ZeroOptimizer\w*|ZeRoOffload|Config)|BF16_Optimizer|Init|initialize",
    ),
    Library(
        "diffusers",
        "0.3",
        r"\w*pipelines/\w+/|utils/dummy"
        r"|models/(transformers|autoencoders)/(?!_|vae|transformer_(2d|flux))",
        modules=r"\w+(\.(?!\w*pipelines|schedulers|quantizers|hooks|guiders|testing_utils)\w+){0,2}",
        whole=r"\w+\.models\.(attention|embeddings)",
        listed=r"pipelines\.|models\.\w+\.|schedulers\.",
        central="Attention|UNet2DConditionModel|AutoencoderKL|ModelMixin|DiffusionPipeline",
    ),
    Library(
        "flash-attn",
        "0.2",
        "models|cute|flash_attn_triton_amd",
        "flash_attn",
        whole=r".*_interface",
        central=r"_?flash_attn\w+|unpad_input|\w*[Rr]otary\w+",
    ),
    Library(
        "huggingface-hub",
        "0.1",
        "inference/|cli|commands",
        "huggingface_hub",
        modules=r"\w+(\.\w+)?|\w+\.utils\._errors",
        whole=r"\w+\.(constants|errors)",
        listed=r"\.inference\.",
        central=r"\w+_download|create_repo|HfFolder|Repository|login",
    ),
    Library(
        "liger-kernel", "0.1", "ops/|transformers/model/", "liger_kernel", modules=r"\w+(\.\w+)?"
    ),
    Library(
        "megatron-core",
        "0.1",
        "inference|export",
        "megatron",
        modules=r"\w+(\.\w+){0,2}|\w+\.core\.(models|transformer|tensor_parallel|distributed)\.\w+",
        central=r"\w*(Transformer|ModelParallel|Optimizer|DataParallel)Config|GPTModel",
    ),
    Library(
        "numpy",
        "1.17",
        r"(f2py|distutils|polynomial|ma|testing|typing)/(?!__init__)",
        modules=r"numpy(\.lib)?",
    ),
    Library(
        "peft",
        "0.1",
        modules=r"\w+(\.\w+)?|\w+\.(utils\.\w+|tuners\.(lora|tuners_utils))",
        central=r"Lora(Config|Model|Layer)|Peft(Model|Config)|get_peft_model|prepare_model\w+",
    ),
    Library(
        "pillow",
        "7.0",
        r"\w+Plugin",
        "PIL",
        modules=r"PIL(\.Image)?",
        whole=r"PIL\.Image",
        central="FreeTypeFont|ImageDraw",
    ),
    Library(
        "pytorch-lightning",
        "0.7",
        "demos",
        "pytorch_lightning",
        modules=_SHALLOW,
        central="Trainer|Lightning(Data)?Module|ModelCheckpoint|Callback|EarlyStopping|ModelHooks",
    ),
    Library(
        "ray",
        "2.0",
        r"(?!(train|tune|air|util)/\w+\.py|\w+\.py|_private/(utils|worker))",
        modules=r"ray(\.(train|tune|air|util))?",
    ),
    Library(
        "timm",
        "0.3.2",
        r"models/(?!_|layers|helpers|registry|hub|vision_transformer\.)",
        modules=r"\w+(\.\w+)?|\w+\.(models\.(layers|helpers)|data\.transforms)",
        central="Block|Attention|VisionTransformer",
    ),
    Library("tokenizers", "0.10", central="Tokenizer|AddedToken"),
    Library(
        "torch",
        "1.4",
        r"(testing|onnx|ao|quantization|_export|_refs|_decomp|_numpy|_vendor|_native|masked"
        r"|distributions|package|jit|fx|_inductor|_dynamo|_functorch|_higher_order_ops)"
        r"/(?!(__init__|config|utils)\.py)",
        modules=r"torch(\.(?!_C|_export|onnx|testing|quantization|_refs|_prims)\w+)?"
        r"|torch\.(nn|optim|cuda|amp|backends|utils)\.(?!_sympy|benchmark|hipify)\w+(\.parametrizations)?"
        r"|torch\.distributed\.((?!rpc|_symmetric)\w+|(fsdp|checkpoint|tensor|_composable)\.(?!_ops)\w+|elastic\.agent\.server\.api)",
        whole=r"torch\.(nn\.functional|optim\.lr_scheduler|utils\._pytree|serialization|library|backends\.cuda)",
        central=r"TensorBase|Tensor|Module|Optimizer|AdamW?|SGD|\w+LR|LRScheduler|ReduceLROnPlateau"
        r"|(Distributed|FullySharded)DataParallel|DataLoader|DeviceMesh|GradScaler|autocast|load"
        r"|checkpoint|init_process_group|scaled_dot_product_attention|fully_shard|interpolate"
        r"|CrossEntropyLoss|cross_entropy|MultiheadAttention|Transformer\w+|GELU|Upsample",
    ),
    Library("torchao", "0.1", "prototype|_models|experimental|testing", modules=r"\w+(\.\w+)?"),
    Library(
        "torchmetrics",
        "0.3",
        r"\w+/(?!__init__|data|imports|checks)",
        modules=r"\w+(\.functional|\.utilities\.\w+)?",
    ),
    Library(
        "torchvision",
        "0.5",
        r"prototype|datasets/(?!__init__|utils)",
        modules=r"\w+(\.\w+)?|\w+\.(transforms\.functional|ops\.misc|models\.resnet)",
        whole=r"\w+\.(transforms\.functional|ops\.misc|models\.resnet)",
        central="Resize|Random(Affine|Rotation|ResizedCrop)|make_grid|save_image",
    ),
    Library(
        "transformers",
        "2.0.0",
        rf"models/(?!({_KEPT_MODELS})/)\w+/"
        r"|.*(modeling_(tf|flax)_|modular_|convert_\w+_to|dummy_)|commands|cli",
        registries=(
            (
                "model_type",
                r"(configuration_auto|auto_mappings)\.py",
                r'\(\s*"([a-z][\w-]*)",\s*"?\w+Config',
            ),
            (
                "model class",
                r"(_auto|auto_mappings)\.py",
                r"\b[A-Z]\w+(?:Model|Config|Tokenizer|Fast|Processor|Extractor|For[A-Z]\w+)\b",
            ),
        ),
        modules=rf"(?!.*\.(testing_utils|pipelines|agents|tools|onnx|data\.|\w*benchmark|modeling_(tf|flax)_|models\.(?!({_KEPT_MODELS})\.))).*",
        whole=r"\w+\.(\w+_utils|trainer|optimization|generation\.utils"
        r"|models\.\w+\.modeling_(llama|qwen2|bloom|clip|mistral))",
        listed=r"transformers\.(models\.(?!auto)|(modeling|configuration|tokenization)_(?!\w*(utils|auto|outputs)))",
        central=r"(Seq2Seq)?Train(er|ingArguments)|Trainer(State|Callback)|Pre[Tt]rained\w+|\w*Cache"
        r"|Generation(Mixin|Config)|(Llama|Qwen2)\w+|Mistral\w+|BitsAndBytesConfig|SpecialTokensMixin"
        r"|apply_rotary_pos_emb|_flash_attention_forward|create_causal_mask|ProcessorMixin",
    ),
    Library(
        "triton",
        "2.0",
        r"third_party|experimental|profiler|tools/(?!tensor_desc|experimental)",
        modules=_SHALLOW,
        central="Autotuner|autotune|Config|CompiledKernel|JITFunction|dot",
    ),
    Library(
        "trl",
        "0.2",
        "scripts|commands",
        modules=r"(?!.*experimental\.).*",
        whole=r"trl\.(core|import_utils|trainer\.utils)",
        central=r"(SFT|DPO|GRPO|PPO|ORPO|KTO|Reward|RLOO|CPO|Model)(Trainer|Config)",
    ),
    Library(
        "vllm",
        "0.2.0",
        r"model_executor/(models/(?!__init__|registry|utils|interfaces)|layers/\w+/\w+/)|third_party"
        r"|benchmarks|transformers_utils/\w+/|entrypoints/\w+/\w+/|distributed/kv_transfer|models/"
        r"|\w*(tool_parsers|reasoning|kernels)/",
        registries=(
            ("architecture", r"models/(__init__|registry)\.py", r'"([A-Z]\w+)":\s*[(A-Z]'),
        ),
        modules=r"\w+(\.(?!envs|_|tool_parsers|reasoning|models|kernels|benchmarks)\w+)?|\w+\.(lora|worker|engine|config)\.\w+",
        central="LLM|LLMEngine|(Async)?EngineArgs|SamplingParams",
    ),
    Library(
        "xformers",
        "0.0.16",
        "benchmarks|_flash_attn|flash_attn",
        modules=r"\w+(\.\w+|\.ops\.fmha)?",
    ),
)
