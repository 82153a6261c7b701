"""A model that sees, cut in two where it calls its language model.

All that a picture changes arrives in that call, as something for each token: its embedding, its position, the
tokens that it attends to, and what later layers add to it. `Embed` runs the model's own code up to the call,
on a whole prompt. A step runs the model on tokens alone, and its call then gets their part of those results.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from hlo_export.errors import CaptureError
from hlo_export.generation.caches import capacity_of
from hlo_export.generation.contract import FEATURES, HAS_FEATURES, POSITION_SHIFT, REACH, TOKEN_INPUT
from hlo_export.generation.pictures.prompts import USUAL_TYPE, is_token_types
from lowering.aten.internals import pytree

Tensors = dict[str, torch.Tensor]

_EMBEDDINGS, _POSITIONS, _MASK = "inputs_embeds", "position_ids", "attention_mask"


class _Reached(Exception):
    """Ends the model's call at its language model."""


def picture_token(model: Any) -> int | None:
    return getattr(model.config, "image_token_id", None)


class Cut:
    """What crosses the cut for `example`, which is a processor's result."""

    def __init__(self, model: Any, example: Tensors) -> None:
        self.model, self.reader = model, model.get_decoder()
        self._parameters = list(inspect.signature(self.reader.forward).parameters)
        self.dtypes = {name: x.dtype for name, x in example.items()}
        count = example["input_ids"].shape[1]
        with torch.no_grad():
            found = self.arguments(example)
        if found.get(_EMBEDDINGS) is None or found[_EMBEDDINGS].shape[1] != count:
            raise CaptureError("its pictures do not take the place of tokens")
        positions: Any = found.get(_POSITIONS)
        is_shifted = positions is not None and (positions != torch.arange(count)).any()
        self.position_axes = positions.shape[:-1] if is_shifted or getattr(positions, "ndim", 0) > 2 else None
        masks = _by_kind(found.get(_MASK))
        used = {"", *(getattr(self.reader.config, "layer_types", None) or masks)}
        self.masks = [kind for kind, mask in masks.items() if kind in used and _sees_ahead(mask)]
        # Other arguments have a row for each token, or for each that a mask among them picks.
        self.per_token: dict[str, torch.dtype] = {}
        self.picked: dict[str, Any] = {}
        self.picker = ""
        for name in self._parameters:
            leaves, structure = pytree.tree_flatten(found.get(name))
            if name in ("input_ids", _EMBEDDINGS, _POSITIONS, _MASK) or not any(map(torch.is_tensor, leaves)):
                continue
            if torch.is_tensor(found[name]) and found[name].shape[:2] == (1, count):
                self.per_token[name] = found[name].dtype
            else:
                self.picked[name] = structure
        if self.picked:
            self._find_picker(found)

    def _find_picker(self, found: Mapping[str, Any]) -> None:
        self.picker = next((name for name, dtype in self.per_token.items() if dtype == torch.bool), "")
        count = int(found[self.picker].sum()) if self.picker else None
        for name in self.picked:
            if any(x.ndim != 2 or len(x) != count for x in pytree.tree_leaves(found[name])):
                raise CaptureError(f"its language model takes {name}, which does not belong to single tokens")
        self._picker_axes = found[self.picker].shape[2:]
        del self.per_token[self.picker]

    @contextlib.contextmanager
    def _intercepted(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[None]:
        forward, is_patched = self.reader.forward, "forward" in vars(self.reader)

        def changed(*args: Any, **kwargs: Any) -> Any:
            return forward(**change(dict(zip(self._parameters, args, strict=False)) | kwargs))

        self.reader.forward = changed
        try:
            yield
        finally:
            if is_patched:
                self.reader.forward = forward
            else:
                del self.reader.forward

    def arguments(self, inputs: Tensors) -> dict[str, Any]:
        """Return those of the language model, in the first call that `generate` would make."""
        model, found = self.model, dict[str, Any]()
        others = {name: x for name, x in inputs.items() if name != "input_ids"}
        if _POSITIONS in inspect.signature(model.forward).parameters:
            others[_POSITIONS] = model._prepare_position_ids_for_generation(inputs["input_ids"], others)
        call = model.prepare_inputs_for_generation(
            inputs["input_ids"], is_first_iteration=True, use_cache=False, **others
        )

        def stop(arguments: dict[str, Any]) -> dict[str, Any]:
            found.update(arguments)
            raise _Reached

        with self._intercepted(stop), contextlib.suppress(_Reached):
            model(**call)
        return found

    def token_inputs(self, inputs: Tensors) -> Tensors:
        """Each result has the shape (1, tokens, ...)."""
        found, places = self.arguments(inputs), torch.arange(inputs["input_ids"].shape[1], dtype=torch.int32)
        results = {FEATURES: found[_EMBEDDINGS].float()}
        if self.position_axes is not None:
            results[POSITION_SHIFT] = (found[_POSITIONS].flatten(0, -2).int() - places).T[None]
        if self.masks:
            masks = _by_kind(found[_MASK])
            results[REACH] = torch.stack([_reach(masks[kind], places) for kind in self.masks], 1)[None]
        for name, dtype in self.per_token.items():
            results[TOKEN_INPUT + name] = (
                found[name].float() if dtype.is_floating_point else found[name].int()
            )
        for name in self.picked:
            is_picked = found[self.picker].reshape(1, -1, 1)
            for index, rows in enumerate(pytree.tree_leaves(found[name])):
                zeros = torch.zeros(1, places.shape[0], rows.shape[1])
                results[f"{TOKEN_INPUT}{name}_{index}"] = zeros.masked_scatter(is_picked, rows.float())
        return results

    def feeding(self, given: Tensors, start: torch.Tensor, capacity: Any) -> Any:
        """Within this context, the language model gets `given` for the tokens from `start` on."""
        return self._intercepted(functools.partial(self._fed, given, start, capacity))

    def _fed(
        self, given: Tensors, start: torch.Tensor, capacity: Any, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        count = given[FEATURES].shape[1]
        places = start + torch.arange(count, dtype=torch.int32)

        def merged(new: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
            is_given = given[HAS_FEATURES].reshape(1, count, *[1] * (own.ndim - 2)) != 0
            return torch.where(is_given, new.to(own.dtype), own)

        if arguments.get(_EMBEDDINGS) is None:
            arguments[_EMBEDDINGS] = self.reader.get_input_embeddings()(arguments.pop("input_ids"))
        arguments[_EMBEDDINGS] = merged(given[FEATURES], arguments[_EMBEDDINGS])
        if self.position_axes is not None:
            shifted = places + given[POSITION_SHIFT][0].T
            arguments[_POSITIONS] = shifted.reshape(*self.position_axes, count).long()
        if self.masks:
            masks = _by_kind(arguments[_MASK])
            for index, kind in enumerate(self.masks):
                dropped = capacity - masks[kind].shape[-1]  # the positions before a sliding window's rows
                masks[kind] = _widened(masks[kind], places - dropped, given[REACH][0, :, index])
            arguments[_MASK] = masks.get("", masks)
        for name, dtype in self.per_token.items():
            new, own = given[TOKEN_INPUT + name].to(dtype), arguments.get(name)
            arguments[name] = new if own is None else merged(new, own)
        if self.picker:  # picking every token keeps the shapes free of values, and the others' rows are zeros
            arguments[self.picker] = torch.ones(1, count, *self._picker_axes, dtype=torch.bool)
        for name, structure in self.picked.items():
            rows = [given[f"{TOKEN_INPUT}{name}_{index}"][0] for index in range(structure.num_leaves)]
            arguments[name] = pytree.tree_unflatten([x.to(self.model.dtype) for x in rows], structure)
        return arguments


def _by_kind(masks: Any) -> dict[str, Any]:
    return dict(masks) if isinstance(masks, Mapping) else {"": masks}


def _visible(mask: torch.Tensor) -> torch.Tensor:
    return mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0


def _sees_ahead(mask: Any) -> bool:
    return torch.is_tensor(mask) and mask.ndim == 4 and bool(_visible(mask).triu(1).any())


def _reach(mask: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Return how far each token looks back, and ahead."""
    distances = torch.where(_visible(mask), places - places[:, None], 0)
    return torch.stack([-distances.amin(1), distances.amax(1)], 1)


def _widened(mask: torch.Tensor, places: torch.Tensor, reach: torch.Tensor) -> torch.Tensor:
    distances = torch.arange(mask.shape[-1], dtype=torch.int32) - places[:, None]
    is_near = (distances >= -reach[:, :1]) & (distances <= reach[:, 1:])
    return mask | is_near if mask.dtype == torch.bool else mask.masked_fill(is_near, 0)


class Embed(torch.nn.Module):
    """Takes a processor's result, with int32 for its integers."""

    def __init__(self, cut: Cut, example: Tensors) -> None:
        super().__init__()
        self.model, self.cut, self.training = cut.model, cut, False
        self.token: Any = picture_token(cut.model)
        # A processor marks the pictures' tokens, or else the answer's, as PaliGemma's does.
        self.marks_pictures = {name: bool(x.any()) for name, x in example.items() if is_token_types(name)}

    def forward(self, tokens: torch.Tensor, **given: torch.Tensor) -> Tensors:
        for name, marks_pictures in self.marks_pictures.items():
            usual = tokens.eq(self.token).int() if marks_pictures else 0
            given[name] = torch.where(given[name] == USUAL_TYPE, usual, given[name])
        given["input_ids"] = tokens
        return self.cut.token_inputs({name: x.to(self.cut.dtypes[name]) for name, x in given.items()})


class SeeingStep(torch.nn.Module):
    """A step that also takes its tokens' part of what `Embed` gave."""

    def __init__(self, step: Any, cut: Cut) -> None:
        super().__init__()
        self.model, self.step, self.cut, self.training = cut.model, step, cut, False

    def forward(self, tokens: torch.Tensor, input_pos: torch.Tensor, **given: torch.Tensor) -> Tensors:
        others = {name: x for name, x in given.items() if not name.startswith(TOKEN_INPUT)}
        with self.cut.feeding(given, input_pos[0], capacity_of(others, self.step.stock.windows)):
            return self.step(tokens, input_pos, **others)
