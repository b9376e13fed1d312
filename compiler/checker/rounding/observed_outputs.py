"""Compares the outputs of the user's own run with the last snapshot's."""

from collections.abc import Mapping, Sequence
from functools import partial

from passlens.compiler.checker.tolerance.array_comparison import all_true, are_comparable, is_equal
from passlens.compiler.checker.tolerance.perturbation import Noise, Perturbation, explain_differences
from passlens.compiler.checker.tolerance.policy import (
    HARDWARE_MARGIN,
    MAX_FULL_MARGIN_ROUNDOFF,
    MAX_ROUNDOFF,
    PASS_MARGIN,
    TolerancePolicy,
)
from passlens.compiler.checker.tolerance.unspecified_results import (
    flip_vector_signs,
    match_sort_ties,
    use_canonical_basis,
    vary_arbitrary_results,
)
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Module
from passlens.compiler.limits import ITERATIONS
from passlens.compiler.ops import get_unspecified
from passlens.compiler.ops.eval_context import Array, Value
from passlens.compiler.ops.unspecified_behavior import has_free_basis
from passlens.compiler.runtime.execution.program import Execution
from passlens.compiler.runtime.execution.value_graph import Missing, ValueGraph, find_ancestors
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import ValueHook
from passlens.compiler.runtime.interpreter.iteration_limit import LoopBudget
from passlens.compiler.trace.array_summary import Difference
from passlens.compiler.trace.step import BackendComparison, Culprit

from .baseline import Baseline, Measurement, calibrate_baselines
from .changed_subgraph import iter_nested_ops
from .hardware_choices import HARDWARE_CHOICES, FlushedSubnormals, HardwareChoice
from .nan_origin import find_non_finite_origin
from .whole_module import evaluate_module

_ITERATION_FACTOR = 100
"""All evaluations for one comparison share this multiple of the iteration limit."""
_SIGN_PROBE_COUNT, _MIN_BASIS_MOVEMENT = 20, 0.01


class ObservedComparison:
    """Explains observed outputs by our own evaluation, then by each hardware choice, and then by random rounding."""

    def __init__(
        self, module: Module, declared: Execution, baselines: Mapping[int, Baseline], platform: Platform
    ) -> None:
        """`declared` is the execution of `module` at declared precision; it is repeated if a loop was left out."""
        self._module, self._inputs, self._baselines, self._platform = module, declared.inputs, baselines, platform
        self._device, self._policy = platform.device, TolerancePolicy(platform.device)
        self._loops = LoopBudget(max_total=_ITERATION_FACTOR * ITERATIONS.value)
        self._declared = self._evaluate_module(False) if declared.missing else declared
        self._has_free_basis = any(map(has_free_basis, module.iter_ops()))
        self._reference = self._evaluate_module(True)
        self._observed: dict[int, Array] = {}
        """The observed outputs that we can compute."""
        self._accepted: dict[int, Array] = {}
        """For each output that has unexplained elements, the mask of the others."""
        self._undecidable: dict[int, Array] = {}
        """For an output, the elements that have more valid values than we can list."""
        self._tie_checked: set[int] = set()
        """The outputs for which every order of a sort's ties has been considered."""
        self._ruined: dict[int, Measurement] = {}
        """The observed outputs that are unstable relative to the first snapshot's."""
        self._culprits: dict[int, Culprit] = {}
        """For each output that a hardware choice ruins, the instruction responsible."""
        self._first_nan: Culprit | None = None

    def _evaluate_module(self, wide: bool, hook: ValueHook | None = None) -> Execution:
        graph = ValueGraph(self._platform, wide)
        graph.loops, graph.hook = self._loops, hook
        if hook and not wide and self._has_free_basis:
            graph.hook = lambda site, evaluate: hook(
                site, partial(use_canonical_basis, self._platform, evaluate=evaluate)
            )
        execution = evaluate_module(self._module, self._inputs, graph)
        if self._loops.exhaustion and not graph.hook:
            raise CannotExecute(self._loops.exhaustion)
        return execution

    def compare_outputs(self, observed: Sequence[HostArray]) -> BackendComparison:
        """Return how the arrays `observed` relate to the module's outputs."""
        left_out: list[Missing] = []
        for index, (array, declared) in enumerate(zip(observed, self._declared.outputs)):
            if missing := next((x for x in (declared, self._reference.outputs[index]) if isinstance(x, Missing)), None):
                if missing.is_fault:
                    raise CannotExecute(missing.reason)
                left_out.append(missing)
                continue
            if array.shape != declared.shape:
                shapes = f"{list(declared.shape)}, but has {list(array.shape)}"
                return BackendComparison(f"in the observed outputs, output {index} should have the shape {shapes}")
            self._observed[index] = self._device.xp.asarray(array, declared.dtype)
            self._accepted[index] = self._device.xp.zeros(array.shape, bool)
            is_unmeasured = self._policy.is_unmeasured(declared, self._reference.outputs[index])
            self._undecidable[index] = is_unmeasured & (declared.dtype.kind in "fc")
            if index in self._baselines:
                measurement = self._baselines[index].measure_output(self._policy, self._observed[index])
                self._ruined |= {index: measurement} if measurement.is_unstable else {}
        actual = dict(self._observed)
        # With any hook, the evaluation has the vectors of the float64 reference.
        measured = self._evaluate_module(False, lambda site, evaluate: evaluate(site)) if self._has_free_basis else None
        self._accept_near_elements(measured or self._declared)
        if measured and self._accepted:
            self._align_bases()
            self._accept_near_elements(measured)
        self._accept_unspecified_results()
        for create_choice in HARDWARE_CHOICES:
            self._try_choice(create_choice())
        for reorders_ties in (True, False):
            noise = Noise(is_declared=True, reorders_ties=reorders_ties, keeps_exact=True)
            self._run_probes(noise._replace(max_roundoff=MAX_FULL_MARGIN_ROUNDOFF), HARDWARE_MARGIN)
            # The same tolerance from larger errors, which also flip the comparisons that hardware's errors could.
            larger = noise._replace(scale=HARDWARE_MARGIN // PASS_MARGIN, max_roundoff=MAX_ROUNDOFF)
            self._run_probes(larger, PASS_MARGIN)
        if self._accepted:
            return self._report_difference(actual)
        skipped = f"{len(left_out)} of {len(observed)} observed outputs: {left_out[0].reason}" if left_out else None
        return self._find_instability()._replace(skipped=skipped, first_nan=self._first_nan)

    def _report_difference(self, actual: Mapping[int, Array]) -> BackendComparison:
        """Describe the first unexplained element of the outputs `actual`: one that is surely wrong, if there is any."""
        if self._loops.exhaustion:
            raise CannotExecute(self._loops.exhaustion)
        references = self._reference.outputs
        for index, accepted in self._accepted.items():
            if not all_true(self._device, mask := accepted | self._undecidable[index]):
                found = Difference.find_first(self._device, mask, references[index], actual[index])
                difference = f"output {index} should be {found.before}{found.index_suffix}, but is {found.after}"
                return BackendComparison(f"in the observed outputs, {difference}", difference=found)
        index, accepted = next(iter(self._accepted.items()))
        found = Difference.find_first(self._device, accepted, references[index], actual[index])
        cause = "an overflow" + " or on the choice of eigenvectors or singular vectors" * self._has_free_basis
        return BackendComparison(
            unchecked=f"the observed output {index} is {found.after}{found.index_suffix}, where float64 gives "
            f"{found.before}; that element depends on {cause}, and no evaluation reproduces it"
        )

    def _align_bases(self) -> None:
        """Shift each observed element by the offset of the nearest value that other signs of the vectors give it."""
        xp, references = self._device.xp, self._reference.outputs
        hooks = (partial(flip_vector_signs, probe_index) for probe_index in range(_SIGN_PROBE_COUNT))
        nearest = {index: references[index] for index, x in self._observed.items() if x.dtype.kind in "fc"}
        for outputs in (self._declared.outputs, *(self._evaluate_module(True, hook).outputs for hook in hooks)):
            for index in (index for index in nearest if not isinstance(outputs[index], Missing)):
                observed, other = self._observed[index], outputs[index]
                is_moved = abs(other - references[index]) > _MIN_BASIS_MOVEMENT * abs(references[index])
                is_nearer = is_moved & (abs(observed - other) < abs(observed - nearest[index]))
                nearest[index] = xp.where(is_nearer, other, nearest[index])
                self._undecidable[index] |= is_moved
        for index, value in nearest.items():
            offset = value - references[index]
            self._observed[index] = self._observed[index] - xp.where(xp.isfinite(offset), offset, 0)
        for index in self._accepted.keys() - nearest.keys():
            self._accept_elements(index, self._observed[index] == self._declared.outputs[index])

    def _accept_unspecified_results(self) -> None:
        """Accept the elements for which any value is valid, and those that the order of a sort's ties explains."""
        if not self._accepted or not any(map(get_unspecified, self._module.iter_ops())):
            return
        graph = ValueGraph(self._platform, False)
        graph.loops = self._loops
        varied = self._evaluate_module(True, vary_arbitrary_results).outputs
        for index in list(self._accepted):
            if (mask := match_sort_ties(graph, self._declared.nodes[index], self._observed[index])) is not None:
                self._tie_checked.add(index)
                self._accept_elements(index, mask)
            if index in self._accepted and are_comparable(varied[index], self._reference.outputs[index]):
                self._accept_elements(index, ~is_equal(varied[index], self._reference.outputs[index]))

    def _accept_near_elements(self, execution: Execution) -> None:
        """Accept the observed elements that are about as near the reference as those of `execution`."""
        for index in list(self._accepted):
            values = self._observed[index], execution.outputs[index], self._reference.outputs[index]
            dtype = self._declared.nodes[index].op.dtype
            self._accept_elements(index, self._policy.is_within_hardware_tolerance(*values, dtype))

    def _accept_elements(self, index: int, mask: Array) -> None:
        self._accepted[index] = self._accepted[index] | mask
        if all_true(self._device, self._accepted[index]):
            del self._accepted[index]

    def _try_choice(self, choice: HardwareChoice) -> None:
        is_needed = self._accepted or self._ruined.keys() - self._culprits.keys()
        if not is_needed or not any(map(choice.applies_to, self._module.iter_ops())):
            return
        execution = self._evaluate_module(False, choice)
        if not choice.moves or any(isinstance(execution.outputs[index], Missing) for index in self._observed):
            return
        for index in self._ruined.keys() - self._culprits.keys():
            if self._reproduces_ruin(index, execution.outputs[index], choice):
                upstream = iter_nested_ops(find_ancestors([execution.nodes[index]], lambda node: node.module is None))
                self._culprits[index] = choice.find_culprit({op.name for op in upstream})
                if self._ruined[index].has_new_non_finite and not self._first_nan:
                    self._first_nan = find_non_finite_origin(self._module, self._inputs, self._platform, choice)
        self._accept_near_elements(execution)

    def _reproduces_ruin(self, index: int, value: Array, choice: HardwareChoice) -> bool:
        """Return whether `value`, output `index` under `choice`, is ruined as the observed output is."""
        baseline, is_finite, observed = self._baselines[index], self._device.xp.isfinite, self._observed[index]
        if self._ruined[index].has_new_non_finite:
            return not all_true(self._device, is_finite(value) | is_finite(observed) | ~is_finite(baseline.declared))
        is_nearer = abs(observed - value) < abs(observed - self._declared.outputs[index]) / 2
        if isinstance(choice, FlushedSubnormals):  # which is not blamed for the zeros that it makes
            is_nearer &= value != 0
        is_unstable = choice.can_ruin and baseline.measure_output(self._policy, value).is_unstable
        return is_unstable and not all_true(self._device, ~is_nearer)

    def _run_probes(self, noise: Noise, margin: float) -> None:
        indices = [index for index in self._accepted if (index in self._tie_checked) != noise.reorders_ties]
        references = self._reference.outputs
        if not indices:
            return

        def run_probe(probe_index: int) -> list[list[tuple[Array, Value]]]:
            outputs = self._evaluate_module(True, Perturbation(noise, probe_index)).outputs
            return [[(references[index], outputs[index]) for index in indices]]

        pairs = [(self._observed[index], references[index]) for index in indices]
        dtypes = [self._declared.nodes[index].op.dtype for index in indices]
        accepted = [self._accepted[index] for index in indices]
        masks = explain_differences(self._device, pairs, dtypes, run_probe, margin, accepted, is_observed=True)
        for index, mask in zip(indices, masks):
            self._accept_elements(index, mask)

    def _find_instability(self) -> BackendComparison:
        for index, measurement in self._ruined.items():
            if index in self._culprits or measurement.has_new_non_finite:
                culprit = Culprit(self._declared.names[index], cause="is finite only for some roundings")
                note = f"the observed output {index} {measurement.drift}"
                return BackendComparison(instability=self._culprits.get(index, culprit), ruined_output=note)
        return BackendComparison()


def check_observed_outputs(
    module: Module, inputs: Sequence[HostArray], observed: Sequence[HostArray], platform: Platform
) -> BackendComparison:
    """Return how `observed` relates to the outputs of `module` on `inputs`, outside a trace."""
    declared, reference = (evaluate_module(module, inputs, ValueGraph(platform, wide)) for wide in (False, True))
    outputs = {
        index: Baseline(*values, declared.nodes[index].op.dtype)
        for index, values in enumerate(zip(declared.outputs, reference.outputs))
        if not any(isinstance(value, Missing) for value in values)
    }
    baselines = calibrate_baselines(platform.device, outputs, inputs)
    return ObservedComparison(module, declared, baselines, platform).compare_outputs(observed)
