"""Every key of a configuration, with its reader and its default."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from boat_ms._compat import losses, values
from boat_ms._compat.values import (
    Reader,
    count,
    flag,
    fraction,
    non_negative,
    optional,
    positive,
    positive_count,
)
from boat_ms.errors import BoatValueError

Keys = dict[str, tuple[Reader, Any]]

TOP: Keys = {
    "lower_iters": (count, 10),
    "return_grad": (flag, False),
    "accumulate_grad": (flag, False),
    "copy_last_param": (flag, True),
    "fogo_batch_input": (flag, False),
    "fo_ol_batch_input": (flag, False),
    "loss_log_path": (optional(values.path), "loss_log.json"),
    "verbose": (flag, True),
    "inner_options": (values.table, {}),
    "outer_options": (values.table, {}),
}

SECTIONS: dict[str, Keys] = {
    "DI": {"lr": (non_negative, 0.1)},
    "GDA": {"alpha_init": (values.number, 0.5), "alpha_decay": (values.number, 0.9)},
    "DM": {
        "auxiliary_v_lr": (non_negative, 0.1),
        "tau": (non_negative, 0.01),
        "p": (positive, 100.0),
        "mu0": (fraction, 0.9),
        "eta0": (positive, 0.5),
        "strategy": (values.one_of("s1", "s2", "s3"), "s3"),
    },
    "RGT": {"truncate_iter": (count, 0)},
    "CG": {"k": (positive_count, 10), "tolerance": (non_negative, 1e-10)},
    "FD": {"r": (positive, 0.01)},
    "IAD": {"rho": (positive, 1.0)},
    "VSO": {
        "z_loop": (positive_count, 5),
        "z_lr": (positive, 0.1),
        "ll_l2_reg": (non_negative, 0.1),
        "ul_l2_reg": (non_negative, 0.01),
        "ul_ln_reg": (positive, 10.0),
        "reg_decay": (values.flag_or_number, 1.0),
    },
    "VFO": {
        "eta": (optional(positive), None),
        "u1": (optional(non_negative), None),
        "y_hat_lr": (positive, 0.1),
    },
    "MESO": {
        "eta": (positive, 0.001),
        "gamma_1": (positive, 0.01),
        "c0": (positive, 0.2),
        "y_hat_lr": (non_negative, 0.1),
    },
    "PGDO": {
        "y_hat_lr": (positive, 0.1),
        "gamma_init": (non_negative, 0.0),
        "gamma_max": (non_negative, 0.2),
        "gamma_argmax_step": (positive_count, 50000),
        "updata_y_ahead": (flag, True),
        "penalty": (values.one_of("difference", "gradient"), "difference"),
    },
    "GAFFO": {
        "gap_lambda": (positive, 1.0),
        "sigma": (non_negative, 0.01),
        "lower_step_size": (optional(positive), None),
        "use_sign_lower_step": (flag, False),
        "maximize": (flag, True),
        "sync_lower_from_upper": (flag, True),
        "projection": (optional(values.function), None),
    },
}

#: A second spelling of a section's key.
_SPELLINGS = {"updata_y_ahead": "update_y_ahead", "gap_lambda": "lambda"}

#: What BOAT's first release called a key, and an operation.
OLDER_KEYS = {"fo_op": "fo_gm", "gm_op": "dynamic_op", "na_op": "hyper_op"}
_RENAMED = {"VSM": "VSO", "VFM": "VFO", "MESM": "MESO", "PGDM": "PGDO"}

_OTHERS = (
    *OLDER_KEYS.values(),
    *(f"{library}_{end}" for end in ("op", "ol") for library in ("fo", "gm", "na")),
    *(f"{level}_level_{part}" for level in ("lower", "upper") for part in ("model", "var", "opt")),
    *("device", "cuda", "gda_loss", "ll_opt"),
)


def canonical(name: Any) -> str:
    """An operation's present name, in capitals."""
    folded = str(name).strip().upper()
    return _RENAMED.get(folded, folded)


def setting(config: Mapping[str, Any], key: str) -> Any:
    """The value of a top-level key."""
    reader, default = TOP[key]
    return reader(f"config[{key!r}]", config.get(key, default))


def raw_section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """An operation's sub-dict, under its present or older name, in any letter case."""
    keys = [key for key in config if canonical(key) == canonical(name)]
    if any(config[key] != config[keys[0]] for key in keys[1:]):
        raise BoatValueError(f"config has both {keys[0]!r} and {keys[1]!r}. Remove one.")
    return values.table(f"config[{keys[0]!r}]", config[keys[0]]) if keys else {}


def section(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A built-in operation's settings, checked and with the defaults."""
    given, found = raw_section(config, name), {}
    for key, (reader, default) in SECTIONS.get(name, {}).items():
        spellings = [word for word in (key, _SPELLINGS.get(key)) if word and word in given]
        read = [reader(f"config[{name!r}][{word!r}]", given[word]) for word in spellings]
        if len(read) == 2 and read[0] != read[1]:
            raise BoatValueError(
                f"config[{name!r}] gives different values to {key!r} and {spellings[1]!r}, which "
                "are one setting. Remove one."
            )
        found[key] = read[0] if read else default
    return found


def unknown(
    config: Mapping[str, Any], loss_config: Mapping[str, Any], operations: Mapping[str, bool]
) -> Iterator[str]:
    """A message for each key that nothing reads.

    ``operations`` has the name of each known operation, and whether it is built in.
    """
    names = {canonical(name): built_in for name, built_in in operations.items()}
    extra = {key: value for key, value in config.items() if canonical(key) not in names}
    yield from _unknown("config", extra, [*TOP, *_OTHERS, *operations])
    for key, given in config.items():
        if names.get(name := canonical(key)) and isinstance(given, Mapping):
            own = list(SECTIONS.get(name, ()))
            own += [_SPELLINGS[word] for word in own if word in _SPELLINGS]
            yield from _unknown(f"config[{key!r}]", given, own)
    yield from _unknown("loss_config", loss_config, losses.NAMES)
    for name in losses.NAMES:
        if isinstance(entry := loss_config.get(name), Mapping):
            yield from _unknown(f"loss_config[{name!r}]", entry, losses.ENTRY_KEYS)


def _unknown(label: str, given: Mapping[str, Any], known: Any) -> Iterator[str]:
    for key in given:
        if key not in known and not str(key).startswith("_"):  # such as "_comment"
            hint = values.nearest(key, known)
            yield f"{label} has the unknown key {key!r}, which no built-in operation reads.{hint}"
