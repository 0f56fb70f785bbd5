"""From a recipe to the model that it starts with, its objective and its optimiser."""

import dataclasses
import re
from collections.abc import Callable
from fnmatch import fnmatch
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from streamtse.errors import SettingError
from streamtse.evaluation.metrics import mos_scorer
from streamtse.model.checkpoints.files import load_model, random_model
from streamtse.model.families import ALL_PRESETS, FAMILIES
from streamtse.train.filter_objective import FilterObjective
from streamtse.train.muon import MuonAdamW
from streamtse.train.objective import Objective
from streamtse.train.recipe import Recipe
from streamtse.train.regeneration_objective import RegenerationObjective
from streamtse.train.token_objectives import (
    Clustering,
    DirectPreference,
    FrozenConditioning,
    TeacherForcing,
)
from streamtse.train.warm_start import warm_start

# The first and last layers are not of the kind that Muon suits.
MUON_WEIGHTS = r".*\.(layers\..*|refiner\.(early|down|up|late))\.weight"


def first_model(recipe: Recipe) -> Any:
    """Make the recipe's model, with the weights of `start_from` if it names any."""
    if recipe.preset and recipe.preset not in ALL_PRESETS:
        raise SettingError(f"There is no preset {recipe.preset}. Choose {', '.join(ALL_PRESETS)}.")
    source = load_model(recipe.start_from) if recipe.start_from else None
    base: Any = ALL_PRESETS[recipe.preset] if recipe.preset else source and source.config
    base, prefix = base.built_on(source.config) if source else (base, "")
    config = _changed(base, recipe.model)
    if recipe.phase not in config.objectives:
        raise SettingError(
            f"This model has no {recipe.phase} phase. Choose {', '.join(config.objectives)}."
        )
    if recipe.phase == "kmeans":
        from streamtse.train.pretrained_parts import with_pretrained_parts

        model = with_pretrained_parts(config, recipe.pretrained, recipe.seed)
        model.untrained = True
    else:
        model = random_model(config, recipe.seed)
    if source:
        warm_start(model, source.state_dict(prefix=prefix), str(recipe.start_from), prefix)
    if max(recipe.references_seconds) > model.config.reference_seconds:
        raise SettingError(
            f"Keep references_seconds to {model.config.reference_seconds:g} or less."
        )
    return model


def _changed(config: Any, changes: dict[str, Any]) -> Any:
    values = dataclasses.asdict(config)
    values["family"] = FAMILIES[config.family].trains_as or config.family
    for key, value in changes.items():
        nested = isinstance(values.get(key), dict) and isinstance(value, dict)
        if key not in values or key == "family" or (nested and value.keys() - values[key].keys()):
            raise SettingError(f"The recipe's [model] cannot set {key} so. Check its spelling.")
        values[key] = values[key] | value if nested else value
    try:
        kind: Any = FAMILIES[values["family"]].config
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise SettingError(f"Correct the recipe's [model]: {place} {fault['msg']}.") from error


def objective_for(recipe: Recipe, model: Any, speakers: int) -> Objective:
    """Wrap a model in the objective of the recipe's phase, and freeze what the recipe names."""
    name, weights = model.config.objectives[recipe.phase], recipe.loss_weights
    makers: dict[str, Callable[[], Objective]] = {
        "filter": lambda: FilterObjective(model, weights, speakers),
        "regeneration": lambda: RegenerationObjective(model, weights),
        "kmeans": lambda: Clustering(model, weights),
        "teacher": lambda: TeacherForcing(model, weights),
        "flc": lambda: FrozenConditioning(model, weights),
        "dpo": lambda: DirectPreference(
            model, weights, recipe.preference, mos_scorer(recipe.preference.scorer)
        ),
    }
    objective = makers[name]()
    names = dict(model.named_parameters())
    for pattern in (*recipe.frozen, *recipe.rate_factors):
        if not (matches := [x for name, x in names.items() if fnmatch(name, pattern)]):
            raise SettingError(f"No weight's name matches {pattern!r}. Try one like 'encoder.*'.")
        if pattern in recipe.frozen:
            for parameter in matches:
                parameter.requires_grad_(False)
    if not any(x.requires_grad for x in names.values()):
        raise SettingError("The recipe freezes every weight. Shorten `frozen`.")
    return objective


def optimiser_for(recipe: Recipe, objective: Objective) -> torch.optim.Optimizer:
    """Group the weights by learning rate, and by whether Muon or AdamW updates them."""
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for name, x in objective.named_parameters():
        factors = recipe.rate_factors.items()
        factor = next((f for key, f in factors if fnmatch(name.removeprefix("model."), key)), 1.0)
        matrix = x.ndim in (2, 4) and bool(re.fullmatch(MUON_WEIGHTS, name))
        muon_rate = recipe.matrix_rate if matrix else None
        group = {
            "params": [],
            "muon": bool(muon_rate),
            "peak_rate": factor * (muon_rate or recipe.other_rate),
            "weight_decay": recipe.weight_decay * matrix,
        }
        if x.requires_grad:
            groups.setdefault((factor, matrix and x.shape), group)["params"].append(x)
    return MuonAdamW(list(groups.values()), betas=(0.9, 0.98))
