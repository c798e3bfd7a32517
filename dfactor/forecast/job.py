"""The file that describes a scheduled forecast."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from dfactor.forecast.calendars import duration
from dfactor.forecast.flows import FlowLayout
from dfactor.forecast.forecaster import FlowForecaster
from dfactor.models.parameters import Share, check_parameters
from dfactor.store import Location


def _beside_the_job(path: str, info: ValidationInfo) -> str:
    return path if "://" in path else str(Path(str(info.context), Path(path).expanduser()))


def _span(text: str) -> str:
    duration(text, "it")
    return text


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Place = Annotated[str, Field(min_length=1), AfterValidator(_beside_the_job)]
Span = Annotated[str, AfterValidator(_span)]
Names = Annotated[list[str], BeforeValidator(_listed)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class JobSource(_Section):
    """The counts. See `FlowLayout`."""

    path: Place
    name: str | None = None
    time: Annotated[Names, Field(max_length=2)] = []
    location: str | None = None
    value: str | None = None
    ignore: Names = []
    time_format: str | None = None
    date_changes_at: Annotated[int, Field(ge=0, le=23)] = 0
    stale_after: Span | None = None
    inputs: Place | None = None

    @property
    def layout(self) -> FlowLayout:
        return FlowLayout(**self.model_dump(exclude={"path", "stale_after", "inputs"}))


class Output(_Section):
    forecasts: Place
    state: Place
    level: Share = 0.8
    lease: Span = "30min"


class Job(_Section):
    input: JobSource
    model: dict[str, Any] = {}
    output: Output

    @classmethod
    def read(cls, path: str | Path) -> "Job":
        """Relative paths are taken from the file's folder, since cron starts anywhere."""
        file = Path(path)
        try:
            settings = tomllib.loads(file.read_text("utf-8-sig"))
            return cls.model_validate(settings, context=os.fspath(file.absolute().parent))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"The job file {file} is not TOML: {error}") from None
        except ValidationError as error:  # Its own text would quote the values, secret or not.
            problems = "; ".join(map(_problem, error.errors()))
            raise ValueError(f"The job file {file} is wrong. {problems}") from None

    def forecaster(self) -> FlowForecaster:
        return FlowForecaster(**self.model)

    @model_validator(mode="after")
    def _usable(self) -> Self:
        known = FlowForecaster().get_params()
        if unknown := [name for name in self.model if name not in known]:
            raise ValueError(f"model.{unknown[0]} is not one of {', '.join(known)}")
        check_parameters(self.forecaster())
        read = [str(Location.of(path)) for path in (self.input.path, self.input.inputs) if path]
        state, forecasts = Location.of(self.output.state), Location.of(self.output.forecasts)
        if state.overlaps(str(forecasts)):
            raise ValueError("output.state and output.forecasts must be apart")
        state.refuse_overlap(read)
        forecasts.refuse_overlap(read)
        return self


def _problem(error: Any) -> str:
    where = ".".join(map(str, error["loc"]))
    if error["type"] in ("missing", "extra_forbidden"):
        return f"{where} is {'missing' if error['type'] == 'missing' else 'not a setting'}"
    return f"{where}{': ' * bool(where)}{error['msg'].removeprefix('Value error, ')}"
