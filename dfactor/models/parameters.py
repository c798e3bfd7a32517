"""Parameters are checked, and parsed from text, by their annotations on the estimator."""

from functools import cache
from typing import Annotated, Any, Literal, TypeAlias, get_type_hints

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

Count: TypeAlias = Annotated[int, Field(ge=1)]
Share: TypeAlias = Annotated[float, Field(gt=0, lt=1)]
Amount: TypeAlias = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Ratio: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Loss: TypeAlias = (
    Literal["frobenius", "kullback-leibler", "itakura-saito", "logistic"]
    | Annotated[float, Field(allow_inf_nan=False)]
)
RandomState: TypeAlias = (
    Annotated[int, Field(ge=0)] | np.random.RandomState | np.random.Generator | None
)


def seed_of(random_state: RandomState) -> int:
    """None is a fixed seed too, so that a fit is repeatable by default."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31 - 1))
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31 - 1))
    return int(random_state or 0)


def plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def check_parameters(estimator: Any) -> None:
    owner: type = type(estimator)
    for name in adapters(owner):
        check_parameter(owner, name, plain(getattr(estimator, name)), strict=True)


def check_parameter(estimator: type, name: str, value: Any, *, strict: bool) -> Any:
    """The value, if it is allowed. Unless `strict`, text is parsed."""
    try:
        return adapters(estimator)[name].validate_python(value, strict=strict)
    except ValidationError as error:
        problems = [problem for problem in error.errors() if problem["type"] != "is_instance_of"]
        wants = dict.fromkeys(p["msg"].removeprefix("Input should be ") for p in problems)
        raise ValueError(
            f"{estimator.__name__}'s {name} cannot be {value!r}. It should be {'; or '.join(wants)}"
        ) from None


@cache
def adapters(estimator: type) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(estimator, include_extras=True)
    config = ConfigDict(arbitrary_types_allowed=True)
    fields = getattr(estimator, "__dataclass_fields__", {})
    return {
        name: TypeAdapter(hints[name], config=config) for name in fields if not name.startswith("_")
    }
