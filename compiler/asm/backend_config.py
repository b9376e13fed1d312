"""Parses and prints cuBLAS and cuDNN calls, which HLO and MLIR encode as custom calls with a JSON `backend_config`."""

import json
import math
from collections.abc import Sequence
from typing import Any

from passlens.compiler.dialects.hlo.convolution import CONVOLUTION_ATTRS
from passlens.compiler.dialects.library.cublas_cudnn import ACTIVATIONS, get_batch_size
from passlens.compiler.dialects.library.cudnn_graph import parse_convolution_graph
from passlens.compiler.ir import Op, Type
from passlens.compiler.ir.types import get_shape
from passlens.compiler.ops import DEFINITIONS, Attr, OpDef

TARGETS = {
    "cublas-gemm": "__cublas$gemm",
    "cublas-lt-matmul": "__cublas$lt$matmul",
    "cublas-lt-matmul-f8": "__cublas$lt$matmul$f8",
    "cublas-lt-matmul-mx": "__cublas$lt$matmul$mx",
    "cudnn-conv": "__cudnn$convForward",
    "cudnn-conv-graph": "__cudnn$convForwardGraph",
    "cudnn-conv-bw-input": "__cudnn$convBackwardInput",
    "cudnn-conv-bw-filter": "__cudnn$convBackwardFilter",
    "cudnn-conv-bias-activation": "__cudnn$convBiasActivationForward",
}
_KINDS = {target: kind for kind, target in TARGETS.items()}
_DIMENSIONS = ("lhs_contracting", "rhs_contracting", "lhs_batch", "rhs_batch")
_CUDNN_ACTIVATIONS = {
    spelling: activation
    for activation, spellings in {
        "NONE": ("kNone", "0"),
        "SIGMOID": ("kSigmoid", "1"),
        "RELU": ("kRelu", "2"),
        "RELU6": ("kRelu6", "3"),
        "TANH": ("kTanh", "5"),
        "ELU": ("kElu", "7"),
        "LEAKY_RELU": ("kLeakyRelu", "8"),
    }.items()
    for spelling in spellings
}


def get_outer_attrs(definition: OpDef) -> Sequence[Attr]:
    """Return the attributes of `definition` that are printed on the call, outside its `backend_config`."""
    return CONVOLUTION_ATTRS if definition.kind.startswith("cudnn") else ()


def _parse_precision(config: dict[str, Any]) -> dict[str, Any]:
    """Return the precision attributes in `config`. An algorithm overrides the operand precisions, so they follow it."""
    algorithm = str(config.get("algorithm", "ALG_UNSET")).removeprefix("ALG_").lower()
    if not algorithm.startswith("dot_"):
        return {"precision": tuple(map(str, config.get("operand_precision", ())))}
    return {"algorithm": algorithm, "precision": ("DEFAULT" if algorithm == "dot_tf32_tf32_f32" else "HIGHEST",) * 2}


def _parse_gemm(config: dict[str, Any]) -> dict[str, Any]:
    config = config.get("gemm_backend_config", config)
    epilogue = set(config.get("epilogue", "DEFAULT").split("_"))
    (activation,) = epilogue - {"DEFAULT", "BIAS", "AUX"} or {"NONE"}
    if activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation}")
    numbers = config["dot_dimension_numbers"]
    return {
        **{name: tuple(map(int, numbers.get(f"{name}_dimensions", ()))) for name in _DIMENSIONS},
        **_parse_precision(config.get("precision_config", {})),
        "alpha": complex(float(config.get("alpha_real", 0)), float(config.get("alpha_imag", 0))),
        "beta": float(config.get("beta", 0)),
        "has_bias": "BIAS" in epilogue,
        "activation": activation,
        "has_aux": "AUX" in epilogue,
        "has_amax": bool(config.get("damax_output")),
        "selected_algorithm": int(config.get("selected_algorithm", -1)),
    }


def _parse_convolution(config: dict[str, Any]) -> dict[str, Any]:
    config = config.get("cudnn_conv_backend_config", config)
    return {
        "scale": float(config.get("conv_result_scale", 1)),
        "side_scale": float(config.get("side_input_scale", 0)),
        "activation": _CUDNN_ACTIVATIONS[str(config.get("activation_mode", "kNone"))],
        "leaky_relu_slope": float(config.get("leakyrelu_alpha", 0)),
        "is_reordered": bool(config.get("reordered_int8_nchw_vect")),
        "graph": parse_convolution_graph(config.get("serialized_graph", "")),
    }


def parse_library_call(target: str, config: str) -> tuple[OpDef, dict[str, Any]] | None:
    """Return the definition and attributes of a call to `target` with the JSON `config`, or None if unsupported."""
    kind = _KINDS.get(target)
    if kind is None:
        return None
    try:
        attrs = (_parse_gemm if kind.startswith("cublas") else _parse_convolution)(json.loads(config or "{}"))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None
    return DEFINITIONS[kind], {**attrs, "spelling": config or None}


def _normalize_number(value: float) -> float | int:
    return int(value) if value.is_integer() and abs(value) < 1e15 else value


def compute_batch_stride(op: Op, side: str, type: Type) -> int:
    """Return the batch stride in elements of gemm `op`'s `side` operand of `type`, or 0 if the batch shares it."""
    batch = op.attrs[f"{side}_batch"]
    if not batch and (op.attrs["lhs_batch"] or op.attrs["rhs_batch"]):
        return 0
    return math.prod(size for d, size in enumerate(get_shape(type)) if d not in batch)


def _format_gemm(op: Op, operands: Sequence[Type]) -> dict[str, Any]:
    attrs = op.attrs
    config: dict[str, Any] = {
        "alpha_real": _normalize_number(attrs["alpha"].real),
        "alpha_imag": _normalize_number(attrs["alpha"].imag),
        "beta": _normalize_number(attrs["beta"]),
        "dot_dimension_numbers": {f"{name}_dimensions": list(map(str, attrs[name])) for name in _DIMENSIONS},
        "batch_size": str(get_batch_size(op)),
        "lhs_stride": str(compute_batch_stride(op, "lhs", operands[0])),
        "rhs_stride": str(compute_batch_stride(op, "rhs", operands[1])),
        "selected_algorithm": str(attrs["selected_algorithm"]),
    }
    if set(attrs["precision"]) - {"DEFAULT"}:
        config["precision_config"] = {"operand_precision": attrs["precision"]}
    if algorithm := attrs.get("algorithm"):
        config["precision_config"] = {"algorithm": f"ALG_{algorithm.upper()}"}
    parts = ("BIAS" * attrs["has_bias"], attrs["activation"].replace("NONE", ""), "AUX" * attrs["has_aux"])
    if any(parts):
        config["epilogue"] = "_".join(filter(None, parts))
    return config


def format_backend_config(op: Op, operands: Sequence[Type]) -> str:
    """Return the JSON `backend_config` of the library call `op`, whose operands have the types `operands`."""
    attrs = op.attrs
    if attrs["spelling"] is not None:
        return str(attrs["spelling"])
    if op.kind.startswith("cublas"):
        config = _format_gemm(op, operands)
    else:
        config = {
            "activation_mode": f"k{attrs['activation'].title()}",
            "conv_result_scale": _normalize_number(attrs["scale"]),
            "side_input_scale": _normalize_number(attrs["side_scale"]),
        }
    return json.dumps(config, separators=(",", ":"))
