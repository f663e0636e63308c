"""Each fast path beside the plain one: how far its results differ, and its speed, both ways."""

import sys
import time
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, MixtralConfig
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from trial_support import HAS_GPU, parser, report

from trainwright.models.kernels.attention import Attention, Documents, Window, attend
from trainwright.models.kernels.functions import functions_for
from trainwright.models.kernels.layers import follow_autocast
from trainwright.models.kernels.varlen import kernels_for
from trainwright.models.kernels.vocabulary import CPU_CHUNK, GPU_CHUNK, head_cross_entropy

DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
if HAS_GPU and not torch.cuda.is_bf16_supported(including_emulation=False):
    DTYPE = torch.float16
TOLERANCE = 0.03 if HAS_GPU else 1e-4
HEAD = 64


def random(*shape, dtype=DTYPE, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def run(function, inputs):
    """The outputs and the gradients, and the least seconds that they took."""
    best, slopes = float("inf"), None
    for _ in range(4):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        copies = [leaf.clone() for leaf in leaves]  # Liger overwrites what it is given.
        own_slopes = slopes and [slope.clone() for slope in slopes]
        start = now()
        with torch.autocast(DEVICE.type, DTYPE, enabled=HAS_GPU):
            outputs = function(*copies)
        outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
        if slopes is None:
            torch.manual_seed(0)
            slopes = [random(*output.shape).to(output.dtype) for output in outputs]
            continue
        gradients = torch.autograd.grad(outputs, leaves, own_slopes)
        best = min(best, now() - start)
    return [tensor.detach().float() for tensor in (*outputs, *gradients)], best


def now():
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def compare(path, plain, inputs, fast_ones):
    expected, plain_seconds = run(plain, inputs)
    for name, fast in fast_ones.items():
        try:
            values, seconds = run(fast, inputs)
        except Exception as error:
            yield {"path": path, "by": name, "raised": repr(error)[:300], "passed": False}
            continue
        pairs = zip(values, expected, strict=True)
        error = max(float((value - right).norm() / right.norm()) for value, right in pairs)
        row = {"path": path, "by": name, "ms": 1e3 * seconds, "speed": plain_seconds / seconds}
        yield {**row, "error": error, "passed": error < TOLERANCE}


def attention(tokens, width, length, window):
    heads, lengths = width // HEAD, (length,) * (tokens // length)
    config = LlamaConfig(
        hidden_size=width, num_attention_heads=heads, num_key_value_heads=heads // 4
    )
    with torch.device("meta"):
        layer = llama.LlamaAttention(config, 0)
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    places = torch.arange(tokens, device=DEVICE)
    distance = places[:, None] - places
    mask = (places[:, None] // length == places // length) & (distance >= 0)
    mask &= distance < (window or tokens)

    def masked(query, key, value):
        key, value = (llama.repeat_kv(tensor, 4) for tensor in (key, value))
        return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)

    def by(kernel):
        documents = Documents(Attention("sdpa", kernel), lengths, bounds)
        return lambda *three: attend(layer, *three, Window(window), documents=documents)[0]

    # The memory-efficient kernel's backward pass knows no window, so its self-test rules it out.
    kernels = [each for each in kernels_for(DEVICE, DTYPE) if each.is_flash or not window]
    fast_ones = {kernel.name: by(kernel) for kernel in kernels} | {"a document at a time": by(None)}
    inputs = [random(1, tokens, n, HEAD).transpose(1, 2) for n in (heads, heads // 4, heads // 4)]
    path = f"attention, {len(lengths)} x {length} tokens" + f", window {window}" * bool(window)
    return compare(path, masked, inputs, fast_ones)


def layers(tokens, width):
    sets = list(functions_for(DEVICE))
    norm = llama.LlamaRMSNorm(width).to(DEVICE)
    yield from compare(
        "RMSNorm",
        lambda states, weight: torch.func.functional_call(norm, {"weight": weight}, states),
        [random(1, tokens, width, dtype=torch.float32), random(width, dtype=torch.float32)],
        {each.name: lambda *two, each=each: each.rms_norm(*two, 1e-6) for each in sets},
    )
    yield from compare(
        "SwiGLU",
        lambda gate, gated: F.silu(gate) * gated,
        [random(1, tokens, 4 * width) for _ in range(2)],
        {each.name: each.swiglu for each in sets},
    )
    angles = random(1, tokens, HEAD // 2, dtype=torch.float32).repeat(1, 1, 2)
    turns = angles.cos(), angles.sin()
    yield from compare(
        "RoPE",
        lambda *two: llama.apply_rotary_pos_emb(*two, *turns),
        [random(1, tokens, width // HEAD // n, HEAD).transpose(1, 2) for n in (1, 4)],
        {each.name: lambda *two, each=each: each.rotate(*two, *turns) for each in sets},
    )


def loss(tokens, width, vocabulary):
    targets = torch.randint(vocabulary, (tokens,), device=DEVICE)
    chunk = GPU_CHUNK if HAS_GPU else CPU_CHUNK
    return compare(
        f"loss over {vocabulary:,} tokens",
        lambda *two: F.cross_entropy(F.linear(*two).float(), targets, reduction="sum"),
        [random(tokens, width), random(vocabulary, width, dtype=torch.float32, scale=0.02)],
        {"chunks": partial(head_cross_entropy, bias=None, targets=targets, chunk=chunk)},
    )


def experts(tokens, width):
    config = MixtralConfig(hidden_size=width, intermediate_size=width, num_local_experts=8)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        plain, cast = MixtralExperts(config), MixtralExperts(config)
    follow_autocast(cast)
    shares, chosen = torch.rand(tokens, 8, device=DEVICE).topk(2)

    def by(module):
        return lambda states, up, down: torch.func.functional_call(
            module, {"gate_up_proj": up, "down_proj": down}, (states, chosen, shares)
        )

    weights = [random(*p.shape, dtype=torch.float32, scale=0.02) for p in plain.parameters()]
    inputs = [random(tokens, width, dtype=torch.float32), *weights]
    return compare("experts", by(plain), inputs, {"the run's precision": by(cast)})


def rows(tokens, width, vocabulary):
    for length, window in ((tokens // 4, None), (tokens // 32, None), (tokens // 2, tokens // 8)):
        yield from attention(tokens, width, length, window)
    yield from layers(tokens, width)
    yield from loss(tokens, width, vocabulary)
    yield from loss(tokens, width, 50_257 if vocabulary > 1000 else 257)
    yield from experts(tokens, width)


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    sizes = (8192, 2048, 128_256) if HAS_GPU else (2048, 512, 49_152)
    torch.backends.cuda.enable_cudnn_sdp(False)  # As in a packed run.
    sys.exit(not report(rows(*(128, 256, 512) if options.toy else sizes), options.json))
