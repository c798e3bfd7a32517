import pandas as pd
import pytest

from dfactor.forecast.dates import as_times
from dfactor.forecast.flows import FlowLayout, read_flows


@pytest.mark.parametrize(
    "spelled",
    [
        ["2025-03-04 15:00", "2025-03-13T15:00:00"],
        ["04/03/2025 15:00", "13/03/2025 15:00"],
        ["3/4/25 3:00 PM", "3/13/25 3:00 PM"],
        ["04.03.2025 15:00", " 13.03.2025  15:00"],
        ["2025/03/04 15:00", "2025/03/13 15:00"],
        ["4 March 2025 15:00", "Mar 13, 2025 3pm"],
        ["2025-03-04T16:00+01:00", "2025-03-13T15:00Z"],
    ],
)
def test_spellings(spelled):
    found = as_times(pd.Index(spelled)).tz_localize(None)
    assert found.equals(pd.DatetimeIndex(["2025-03-04 15:00", "2025-03-13 15:00"]))


@pytest.mark.parametrize(
    ("spelled", "cause"),
    [
        (["03/04/2025", "04/04/2025"], "ambiguous: it may be 03 April or 04 March.*%d/%m/%Y"),
        (["2025-03-04", "soon"], "'soon' cannot be read"),
        (["13/03/2025", "03/14/2025"], "cannot be read"),
        (["2025-03-04 10:00Z", "2025-03-04 11:00"], "has none"),
        (["2025-03-04", None], "Row 2 .* no time"),
    ],
)
def test_bad_spellings(spelled, cause):
    with pytest.raises(ValueError, match=cause):
        as_times(pd.Index(spelled))


def test_dates_and_hours_of_a_day_that_starts_at_six(tmp_path):
    path = tmp_path / "counts.csv"
    path.write_text("date;hour;year;a\n3/4/25;23:00-23:59;2025;1,5\n3/4/25;0:00-0:59;2025;\n")
    layout = FlowLayout(None, ["date", "hour"], None, None, ["year"], "%d/%m/%y", 6)
    flows = read_flows(path, layout)
    assert flows.times.equals(pd.DatetimeIndex(["2025-04-03 23:00", "2025-04-04 00:00"]))
    assert flows.matrix.shape == (2, 1)
    assert flows.matrix.values[0, 0] == 1.5


def test_a_long_table_keeps_its_labels_and_its_repeats(tmp_path):
    path = tmp_path / "counts.csv"
    path.write_text("t,id,n\n2025-01-01,007,1\n2025-01-01,7,2\n2025-01-01,7,3\n2025-01-02,007,4\n")
    flows = read_flows(path, FlowLayout(location="id", value="n"))
    assert flows.matrix.features.index.tolist() == ["007", "7"]
    assert flows.times.day.tolist() == [1, 1, 2]
    assert flows.matrix.values[:2, 1].tolist() == [2, 3]
