"""Compiles and executes the HLO modules that `jobs.json` in the directory `sys.argv[1]` lists.

It runs in the user's Python, 3.10 or later, and imports nothing from Passlens. Module N is the file `N.hlo`, and its
input set K is `N.K.inputs.npz`. It writes `N.K.outputs.npz` for each, and then `N.status`, which is empty on success.
"""

import functools
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any


def _parse_module(text: str) -> Any:
    """Return the serialized proto of the HLO module `text`."""
    jax, xla = importlib.import_module("jax"), importlib.import_module("jax._src.lib").xla_client
    if "lapack_" in text:
        # JAX loads its LAPACK kernels when it first lowers a call to one.
        jax.jit(jax.numpy.linalg.cholesky).lower(jax.ShapeDtypeStruct((2, 2), "float32"))
    return getattr(xla, "hlo", xla._xla).hlo_module_from_text(text).as_serialized_hlo_module_proto()


def _compile_with_passes(proto: bytes, devices: list[Any], uses_shardy: bool) -> Any:
    xla, client = importlib.import_module("jax._src.lib").xla_client, devices[0].client
    # PJRT's Python binding compiles only MLIR.
    mlir_text, options = xla._xla.mlir.xla_computation_to_mlir_module(xla.XlaComputation(proto)), xla.CompileOptions()
    if len(devices) > 1:
        options = importlib.import_module("jax._src.compiler").get_compile_options(
            num_replicas=1, num_partitions=len(devices), device_assignment=[devices]
        )
        options.executable_build_options.use_shardy_partitioner = uses_shardy
        options.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]
    if hasattr(client, "compile_and_load"):
        return client.compile_and_load(mlir_text, xla.DeviceList(tuple(devices)), options)
    return client.compile(mlir_text, options)


def _execute_partitioned(executable: Any, proto: bytes, devices: list[Any], inputs: list[Any]) -> list[Any]:
    """Return the global outputs of `executable`, which was compiled from `proto`, on the global `inputs`."""
    jax, xla = importlib.import_module("jax"), importlib.import_module("jax._src.lib").xla_client
    create_sharding = functools.partial(importlib.import_module("jax._src.sharding_impls").GSPMDSharding, devices)
    result = xla.XlaComputation(proto).program_shape().result_shape()
    shapes = [shape.dimensions() for shape in (result.tuple_shapes() if result.is_tuple() else [result])]
    arguments = list(map(jax.device_put, inputs, map(create_sharding, executable.get_parameter_shardings() or ())))
    shards = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
    shardings = map(create_sharding, executable.get_output_shardings())
    return list(map(jax.make_array_from_single_device_arrays, shapes, shardings, shards))


def _compile_scheduled(proto: bytes, device: Any) -> Any:
    """Compile a placeholder, and replace it by `proto` after the last pass. MLIR would lose layouts and configs."""
    jax, xla = importlib.import_module("jax"), importlib.import_module("jax._src.lib").xla_client
    if not importlib.util.find_spec("jax.extend.xla"):
        raise NotImplementedError(f"jax {jax.__version__} cannot compile a module without its passes")
    extension, signature = importlib.import_module("jax.extend.xla"), xla.XlaComputation(proto).program_shape()
    result, stage = signature.result_shape(), extension.PipelineStage.POST_SCHEDULER

    def create_placeholder(*arguments: Any) -> Any:
        shapes = result.tuple_shapes() if result.is_tuple() else [result]
        return [jax.numpy.zeros(shape.dimensions(), shape.numpy_dtype()) for shape in shapes]

    parameters = [jax.ShapeDtypeStruct(x.dimensions(), x.numpy_dtype()) for x in signature.parameter_shapes()]
    extension.register_hlo_module_transformation(
        lambda _: proto, name="replace", stage=stage, platforms=device.platform
    )
    try:
        with jax.default_device(device):
            return jax.jit(create_placeholder, keep_unused=True).lower(*parameters).compile().runtime_executable()
    finally:
        extension.clear_hlo_module_transformation("replace", stage, device.platform)


def _run_job(directory: Path, index: int, job: dict[str, Any], platform: "str | None") -> None:
    jax, np = importlib.import_module("jax"), importlib.import_module("numpy")
    devices, text = jax.devices(platform)[: job["device_count"]], (directory / f"{index}.hlo").read_text("utf-8")
    if len(devices) < job["device_count"]:
        raise ValueError(f"the module needs {job['device_count']} devices, and JAX has {len(devices)}")
    proto = _parse_module(text)
    executable = (
        _compile_with_passes(proto, devices, "xla.sdy." in text)
        if job["runs_passes"]
        else _compile_scheduled(proto, devices[0])
    )
    for set_index in range(job["input_set_count"]):
        with np.load(directory / f"{index}.{set_index}.inputs.npz") as archive:
            inputs = [archive[f"arr_{i}"].view(jax.numpy.dtype(name)) for i, name in enumerate(job["dtypes"])]
        if len(devices) > 1:
            outputs = _execute_partitioned(executable, proto, devices, inputs)
        else:
            outputs = executable.execute([jax.device_put(x, devices[0]) for x in inputs])
        arrays = (x if x.dtype.isbuiltin == 1 else x.view(f"V{x.itemsize}") for x in map(np.asarray, outputs))
        np.savez(directory / f"{index}.{set_index}.outputs.npz", *arrays)


def main() -> None:
    """Run each job that has no status yet."""
    directory = Path(sys.argv[1])
    request = json.loads((directory / "jobs.json").read_text("utf-8"))
    sys.path[:] = request["import_paths"] or sys.path[1:]
    config = importlib.import_module("jax").config
    config.update("jax_enable_x64", True)
    config.update("jax_num_cpu_devices", max(job["device_count"] for job in request["jobs"]))
    for index, job in enumerate(request["jobs"]):
        if not (status_path := directory / f"{index}.status").exists():
            try:
                _run_job(directory, index, job, request["platform"])
                status_path.write_text("", "utf-8")
            except Exception as error:
                status_path.write_text(f"{type(error).__name__}: {error}", "utf-8")


if __name__ == "__main__":
    main()
