"""What each picture holds, read back from its artists."""

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner

import dfactor
from dfactor import NMF, PCA, ConsensusNMF, JointNMF, Preprocess, plot, select_rank
from dfactor.cli import main
from tests.cells import counts, labelled
from tests.planted import ocean


@pytest.fixture(autouse=True)
def drawn_and_closed():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


@pytest.fixture
def cells():
    return labelled(counts(90, 30)[0])


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_scree(cells):
    pca, programs = PCA(4).fit(cells), ConsensusNMF(3, n_init=2).fit(cells)
    for model, sizes, line in [
        (pca, pca.explained_variance_ratio_, pca.explained_variance_ratio_.cumsum()),
        (programs, programs.weights_, programs.stability_),
    ]:
        bars, twin = plot.scree(model).axes
        np.testing.assert_allclose([bar.get_height() for bar in bars.patches], sizes)
        np.testing.assert_allclose(twin.lines[0].get_ydata(), line)


def test_loss_on_the_users_axes(cells):
    model, (figure, ax) = NMF(3).fit(cells), plt.subplots()
    assert plot.loss(model, ax=ax) is figure
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), model.loss_curve_)
    with pytest.raises(ValueError, match="keeps no loss curve"):
        plot.loss(PCA(2).fit(cells))


def test_ranks(cells):
    found = select_rank(cells, range(2, 7), n_init=2)
    top, bottom = plot.ranks(found).axes
    np.testing.assert_array_equal(top.lines[0].get_ydata(), found.table.held_out_error)
    np.testing.assert_array_equal(bottom.lines[0].get_ydata(), found.table.stability)


def test_sampled_points_keep_their_own_colour(scheduler):
    values = np.arange(5000.0)[:, None] * [1, 2, 3]
    ax = plot.scores(
        da.from_array(values, 700), values[:, 0], components=(2, 0), max_points=300
    ).axes[0]
    (dots,) = ax.collections
    np.testing.assert_array_equal(dots.get_offsets(), dots.get_array()[:, None] * [3, 1])
    assert len(set(dots.get_array())) == 300
    assert dots.get_array().max() > 4500
    assert ax.get_title() == "300 of 5,000 samples"


def test_labels_are_matched_by_sample_and_stay_text():
    values = pd.DataFrame([[0.0, 0], [1, 1], [2, 2]], index=list("abc"))
    color = pd.Series({"c": None, "b": "_b", "a": r"$\x$"}, name="kind")
    ax = plot.scores(values, color).axes[0]
    legend, (dots,) = ax.get_legend(), ax.collections
    assert texts(legend.get_texts()) == [r"$\x$", "_b", "other or missing"]
    colours = dots.get_facecolors()[np.argsort(dots.get_offsets()[:, 0])]
    np.testing.assert_array_equal(colours, [own.get_color() for own in legend.legend_handles])


def test_a_coordinate_colours_the_scores(cells):
    scores = PCA(2).fit_transform(cells)
    assert texts(plot.scores(scores.T, "batch").axes[0].get_legend().get_texts()) == list("abc")
    assert len(plot.scores(scores, "cell").axes[0].get_legend().get_texts()) == 21
    assert plot.scores(PCA(2).fit_transform(ocean()), "time").axes[1].get_ylabel() == "time"
    with pytest.raises(ValueError, match="'tissue' is not a coordinate"):
        plot.scores(scores, "tissue")
    with pytest.raises(ValueError, match="two of 0 to 1"):
        plot.scores(scores, components=(0, 2))


@pytest.mark.parametrize("named", [True, False])
def test_bars_are_the_top_features(cells, named):
    model = PCA(3, preprocess=Preprocess(n_top_features=12)).fit(cells if named else cells.values)
    (ax,), top = plot.components(model, [2], top=4).axes, model.top_features(4).loc[2]
    assert texts(ax.get_yticklabels()) == list(map(str, top.iloc[:, 0]))
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], top.loading)


def test_maps_have_longitude_across_and_no_land():
    model = PCA(2).fit(ocean().transpose("time", "lon", "lat"))
    ax = plot.components(model).axes[0]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("lon", "lat")
    np.testing.assert_array_equal(
        ax.collections[0].get_array().filled(np.nan), model.components_[0].T
    )


def test_flat_features_as_images_or_curves(cells):
    model = NMF(2).fit(cells.values)
    image = plot.components(model, shape=(5, 6)).axes[0].images[0].get_array()
    np.testing.assert_array_equal(image, model.components_[0].reshape(5, 6))
    curve = plot.components(model).axes[1].lines[0].get_ydata()
    np.testing.assert_array_equal(curve, model.components_[1])
    with pytest.raises(ValueError, match="does not hold the 30 features"):
        plot.components(model, shape=(5, 5))


def test_each_table_has_its_panels(cells):
    data = xr.Dataset({"rna": cells, "protein": (("cell", "marker"), cells.values[:, :3])})
    titles = [ax.get_title() for ax in plot.components(JointNMF(2).fit(data), [1]).axes]
    assert titles == ["component 1: rna", "component 1: protein"]


@pytest.mark.parametrize("named", [True, False])
def test_each_factor_of_a_tensor_has_its_panels(named):
    field = ocean().fillna(0)
    model = dfactor.NTF(2).fit(field if named else field.values)
    panels = plot.components(model, [1]).axes
    modes = field.dims if named else ["mode 0", "mode 1", "mode 2"]
    assert [ax.get_title() for ax in panels] == [f"component 1: {mode}" for mode in modes]
    np.testing.assert_array_equal(panels[0].lines[0].get_ydata(), model.factors_[0][:, 1])


def test_from_the_command_line(cells, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells.to_zarr("cells.zarr", zarr_format=2)
    NMF(3).fit(cells).save("model.zarr")

    def run(line):
        return CliRunner().invoke(main, line.split(), catch_exceptions=False).output

    run("transform model.zarr cells.zarr scores.zarr")
    for kind in ("scree", "loss", "components -c 1"):
        assert "Drew" in run(f"plot {kind} model.zarr model.svg --overwrite")
    assert "component 1" in (tmp_path / "model.svg").read_text()
    run("plot scores scores.zarr saved.png --color batch")
    run("plot scores cells.zarr fresh.png --color batch --model model.zarr")
    assert (tmp_path / "saved.png").read_bytes() == (tmp_path / "fresh.png").read_bytes()
    assert "no scores in cells.zarr" in run("plot scores cells.zarr other.png")
    assert "exists" in run("plot scree model.zarr saved.png")
    assert "picture format" in run("plot scree model.zarr cells.zarr --overwrite")
    assert "overlaps" in run("plot scree model.zarr model.zarr/scree.png")
