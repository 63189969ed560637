"""Keeping packed and flattened documents from attending to each other in transformers' models.

transformers tells documents apart by `position_ids` that restart, but only if the model keeps no
cache, and under flash or sparse attention only if it is told their bounds. Some architectures never
do. So before a model's first packed batch, it is tried on two tiny documents, packed and alone.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from pipeline.bridges.positions import document_positions
from pipeline.data.fields import BOUNDS, IDS, MASK, POSITIONS
from pipeline.torch.loader import Loader
from pipeline.util.randomness import RandomState

_FIRST, _SECOND = 7, 9  # the tokens of the two documents
_ADVICE = (
    "Give it padded batches, without Pack or padding='flatten'. If documents may see each other, "
    "leave the positions out with Collate(columns=['input_ids', 'labels'])."
)


class _Habits(NamedTuple):
    """What trying a model has shown."""

    attention: str  # the implementation that it was tried with
    first_position: int | None  # the one that it counts from; None if it has no output per token


_tried: WeakKeyDictionary[torch.nn.Module, _Habits] = WeakKeyDictionary()


def refusal(what: str, why: str) -> ValueError:
    """The error for something that lets packed documents see each other."""
    return ValueError(f"{what} cannot keep packed or flattened documents apart: {why}. {_ADVICE}")


@contextlib.contextmanager
def documents_apart(
    models: Iterable[torch.nn.Module], loader: Loader | None, sharded: bool = False
) -> Iterator[None]:
    """Within the block, the transformers models among these keep the loader's documents apart.

    One that cannot raises when it is first given them. `sharded` says that each rank sees only a
    part of a sequence, as under DeepSpeed's sequence parallelism, so that no model can be tried.
    """
    library = sys.modules.get("transformers.modeling_utils")
    is_packed = loader is not None and loader.pipeline._traits_so_far().packed
    separator = _Separator(sharded)
    with contextlib.ExitStack() as hooks:
        for model in models if is_packed else ():
            for module in model.modules():  # wrappers such as PEFT's skip the outermost's hooks
                if library and isinstance(module, library.PreTrainedModel):
                    before = module.register_forward_pre_hook(separator.before, with_kwargs=True)
                    hooks.callback(before.remove)
                    hooks.callback(
                        module.register_forward_hook(separator.after, always_call=True).remove
                    )
        yield


class _Separator:
    """Hooks that complete the outermost model's arguments if they hold several documents a row.

    A model is tried from within its hook. All ranks get there in the same step, and FSDP or
    DeepSpeed has gathered the model's own parameters by then.
    """

    def __init__(self, sharded: bool) -> None:
        self._sharded, self._outermost = sharded, None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, model: Any, args: Any, options: dict[str, Any]) -> Any:
        positions: Any = options.get(POSITIONS)
        others = (options.get(name) for name in (MASK, "past_key_values"))
        is_packed = positions is not None and all(each is None for each in others)
        if self._outermost is not None and positions is None:  # such as a vision tower
            return args, {name: value for name, value in options.items() if name not in BOUNDS}
        if self._outermost is not None or not is_packed or positions.ndim != 2:
            return None
        self._outermost, attention = model, str(model.config._attn_implementation)
        if model not in _tried or _tried[model].attention != attention:
            first = _unchecked(model) if self._sharded else _tried_out(model, positions.device)
            _tried[model] = _Habits(attention, first)
        if (first := _tried[model].first_position) is None:
            self._outermost = None  # so the model within it is tried
            return None
        if self._sharded:
            return args, {**options, "use_cache": False}
        return args, _completed(model, options, first)

    def after(self, model: Any, args: Any, output: Any) -> None:
        if model is self._outermost:
            self._outermost = None


def _completed(model: Any, options: Mapping[str, Any], first_position: int) -> dict[str, Any]:
    """A packed batch's arguments, with all that a model needs to tell its documents apart."""
    positions, more = options[POSITIONS], {"use_cache": False}
    if options.get("cu_seq_lens_q") is None and (_uses_flash(model) or _is_sparse(model)):
        more |= _boundaries(positions)
    return {
        **options,
        **more,
        POSITIONS: document_positions(model, options) + first_position,
    }


def _is_sparse(model: Any) -> bool:
    """Whether an indexer picks what each token attends to. Given bounds, it takes only one row."""
    return hasattr(model.config.get_text_config(), "index_topk")


def _uses_flash(model: Any) -> bool:
    return "flash" in str(model.config._attn_implementation)


def _boundaries(positions: torch.Tensor) -> dict[str, Any]:
    """What variable-length attention takes, for all rows laid end to end."""
    firsts = torch.nn.functional.pad(positions.flatten() == 0, (0, 1), value=True)
    firsts[:: positions.shape[1]] = True
    bounds, longest = firsts.nonzero()[:, 0].int(), positions.shape[1]
    names = {"cu_seq_lens": bounds, "max_length": longest}
    return {f"{name}_{side}": value for name, value in names.items() for side in "qk"}


def _unchecked(model: Any) -> int:
    if not _uses_flash(model):
        raise refusal(type(model).__name__, "sequence parallelism needs flash attention for that")
    return _vouched(model, "each rank sees a part of the sequence")


def _vouched(model: Any, why_untried: str) -> int:
    """The position that an untried model counts from. Raises unless the user vouches for it."""
    if not any(getattr(module, "keeps_documents_apart", False) for module in model.modules()):
        raise ValueError(
            f"Evenfeed cannot check that {type(model).__name__} keeps packed documents apart "
            f"({why_untried}). Compare its output for two documents packed and alone. If they "
            f"agree, set model.keeps_documents_apart = True. Otherwise: {_ADVICE}"
        )
    return 0


def _tried_out(model: Any, device: torch.device) -> int | None:
    """The position that a model counts from. Raises if a packed document differs from one alone."""
    try:
        with _left_as_it_is(model), _rounding_in(model, device) as roundings, torch.no_grad():
            first_position, problem = _compare(model, device, roundings)
    except _NoTokensError:
        return None
    except Exception as error:  # a model may need any other input
        return _vouched(model, repr(error))
    if problem:
        raise refusal(type(model).__name__, problem)
    return first_position


@contextlib.contextmanager
def _left_as_it_is(model: torch.nn.Module) -> Iterator[None]:
    """A block without dropout, after which the modes and the random state are as before."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with RandomState(device=True):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def _rounding_in(model: torch.nn.Module, device: torch.device) -> Iterator[set[float]]:
    """The precisions in which a model's layers compute within the block.

    Its output does not tell: accelerate puts autocast, and a cast to float32, inside `forward`.
    Where the weights allow, each layer turns autocast off, so that rounding hides no small leak.
    """
    found: set[float] = set()

    def note(module: Any, args: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            found.add(torch.finfo(output.dtype).eps)

    def be_exact(module: Any, args: Any) -> None:
        torch.set_autocast_enabled(device.type, False)

    is_float32 = {each.dtype for each in model.parameters()} == {torch.float32}
    can_be_exact = is_float32 and not _uses_flash(model)
    with contextlib.ExitStack() as hooks:
        was_enabled = torch.is_autocast_enabled(device.type)
        hooks.callback(torch.set_autocast_enabled, device.type, was_enabled)
        for module in model.modules():
            hooks.callback(module.register_forward_hook(note).remove)
            if can_be_exact:
                hooks.callback(module.register_forward_pre_hook(be_exact).remove)
        yield found


class _NoTokensError(Exception):
    """A model gives no output for each token, as one that classifies a sequence does not."""


def _compare(model: Any, device: torch.device, roundings: set[float]) -> tuple[int, str | None]:
    """The position that a model counts from, and what is wrong with its packed documents.

    Every rank makes the same calls, whatever their results. Rounding differs with the shape of the
    input, so the sharp comparisons are between inputs of one shape.
    """
    config = model.config.get_text_config()
    pad = getattr(config, "pad_token_id", None) or 0
    usable = torch.tensor([n for n in range(3, min(config.vocab_size, 32)) if n != pad])
    ids, changed = usable[torch.arange(64).view(2, 2, 16) * 5 % len(usable)].to(device)
    changed[0, _FIRST:], changed[1] = ids[0, _FIRST:], ids[1]  # only row 0's first document differs
    positions = torch.cat([torch.arange(_FIRST), torch.arange(_SECOND)]).to(device).repeat(2, 1)

    def run(ids: torch.Tensor, positions: torch.Tensor | None = None, first: int = 0) -> Any:
        if positions is not None and len(ids) > 1 and _is_sparse(model):
            return run(ids.view(1, -1), positions.view(1, -1), first)[0].unflatten(0, ids.shape)
        options: dict[str, Any] = {IDS: ids.contiguous(), "use_cache": False}
        if positions is not None:
            options = _completed(model, {**options, POSITIONS: positions}, first)
        if getattr(model.config, "is_encoder_decoder", False):
            options["decoder_input_ids"] = options[IDS]
        return _for_each_token(model.forward(**options), ids)

    second, counting = ids[:1, _FIRST:], positions[:1, _FIRST:].contiguous()
    alone = run(second)
    # RoBERTa and its kind count from after their padding index.
    fits = pad + 1 + _SECOND < getattr(config, "max_position_embeddings", 0)
    errors = {n: _error(run(second, counting, n), alone) for n in (0, pad + 1)[: 1 + fits]}
    rounding = max(torch.finfo(alone.dtype).eps, *roundings, 1e-5)
    first = 0 if errors[0] <= rounding else min(errors, key=errors.__getitem__)
    packed, other = run(ids, positions, first), run(changed, positions, first)
    noise = 4 * _error(other[1], packed[1])  # with experts, other rows change the rounding
    has_experts = any("expert" in name for name, _ in model.named_modules())
    if _error(other[0, _FIRST:], packed[0, _FIRST:]) > (rounding if has_experts else 1e-5) + noise:
        return first, "a document's output depends on the document before it"
    if _error(packed[:1, _FIRST:], alone) > max(32 * rounding, 0.01) + noise:
        return first, "a packed document's output is not the one that it has alone"
    return first, None


def _for_each_token(output: Any, ids: torch.Tensor) -> torch.Tensor:
    values = output.values() if isinstance(output, Mapping) else output
    for value in values:
        if isinstance(value, torch.Tensor) and value.ndim == 3 and value.shape[:2] == ids.shape:
            return value
    raise _NoTokensError


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The difference, as a share of how much the expected output varies from token to token."""
    found, expected = (each.float().nan_to_num(0, 0, 0) for each in (found, expected))
    spread = (expected - expected.mean(dim=-2, keepdim=True)).norm()
    return float((found - expected).norm() / spread.clamp(min=1e-30))
