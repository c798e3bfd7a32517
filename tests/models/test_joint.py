import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sparse
import xarray as xr
from click.testing import CliRunner
from sklearn.decomposition import NMF as Reference
from sklearn.utils.estimator_checks import parametrize_with_checks

import dfactor
from dfactor import NMF, JointNMF, Preprocess
from dfactor.cli import main
from tests.cells import labelled
from tests.containers import sparse_chunks


@pytest.fixture
def data():
    """Three programs, of which RNA shows two and the far smaller protein table the third."""
    rng = np.random.default_rng(0)
    w = rng.gamma(0.5, size=(200, 3))
    rna = 100 * w[:, :2] @ rng.gamma(0.5, size=(2, 80)) * rng.uniform(0.7, 1.3, (200, 80))
    protein = w[:, 1:] @ rng.gamma(1, size=(2, 6)) * rng.uniform(0.95, 1.05, (200, 6))
    tables = {"rna": labelled(rna), "protein": (("cell", "marker"), protein)}
    return xr.Dataset(tables, {"marker": list("uvwxyz")})


def errors(model, data):
    residual = data - model.inverse_transform(model.transform(data))
    return np.sqrt((residual**2).sum() / (data**2).sum())


@parametrize_with_checks([JointNMF(2)])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_the_small_table_is_not_drowned(data):
    model = JointNMF(3).fit(data)
    assert errors(model, data).protein < 0.05
    assert errors(NMF(3).fit(data), data).protein > 0.3
    assert model.table_shares_.sel(table="protein").max() > 0.95
    both = np.hstack([table / np.linalg.norm(table) for table in data.values()])
    expected = Reference(3, max_iter=2000, tol=1e-6).fit(both).reconstruction_err_
    assert np.linalg.norm(errors(model, data).to_dataarray()) < 1.0005 * expected


@pytest.mark.parametrize("loss", ["frobenius", "kullback-leibler"])
def test_a_tables_units_do_not_matter(data, loss):
    other = data.assign(protein=data.protein * 1e-6)
    found, expected = (errors(JointNMF(3, loss=loss).fit(own), own) for own in (other, data))
    xr.testing.assert_allclose(found, expected, rtol=1e-2)


def test_importance(data):
    plain, tilted = JointNMF(2).fit(data), JointNMF(2, importance={"rna": 30}).fit(data)
    assert errors(tilted, data).rna < errors(plain, data).rna
    ratio = tilted.table_weights_ / plain.table_weights_
    assert float(ratio[0] / ratio[1]) == pytest.approx(30)
    with pytest.raises(ValueError, match="names 'atac', but the tables are"):
        JointNMF(2, importance={"atac": 2}).fit(data)
    with pytest.raises(ValueError, match="table 'protein' is zero"):
        JointNMF(2).fit(data.assign(protein=0 * data.protein))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_dict_of_any_tables_is_matched_by_sample(data, lazy, scheduler):
    x = sparse_chunks(data.rna.values, (64, 50)) if lazy else sp.csr_array(data.rna.values)
    rna = anndata.AnnData(x, pd.DataFrame(index=data.cell), pd.DataFrame(index=data.gene))
    tables = {"rna": rna, "protein": data.protein.to_pandas()[::-1]}
    model, expected = JointNMF(3).fit(tables), JointNMF(3).fit(data)
    np.testing.assert_allclose(model.transform(tables), expected.transform(data), atol=1e-4)
    pd.testing.assert_frame_equal(model.top_features(3), expected.top_features(3))
    with pytest.raises(ValueError, match="'protein' lacks 1 of the samples.*c199"):
        model.transform(tables | {"protein": tables["protein"][1:]})


@pytest.mark.parametrize("chunks", [None, {"cell": 64}])
def test_sparse_and_dense_variables_through_the_accessor(data, chunks):
    mixed = data.assign(rna=data.rna.copy(data=sparse.COO.from_numpy(data.rna.values)))
    result = (mixed.chunk(chunks) if chunks else mixed).dfactor.joint_nmf(3)
    np.testing.assert_allclose(result.scores, JointNMF(3).fit_transform(data), atol=1e-4)
    assert mixed.assign(result)["components.protein"].dims == ("component", "marker")


def test_save_and_load_with_preprocessing(data, tmp_path):
    tables = {name: table.to_pandas() for name, table in data.items()}
    model = JointNMF(3, importance={"rna": 2}, preprocess=Preprocess(n_top_features=20))
    model.fit(tables).save(tmp_path / "model.zarr")
    loaded = dfactor.load(tmp_path / "model.zarr")
    assert loaded.n_passes_ == 3
    assert loaded.table_shares_.equals(model.table_shares_)
    pd.testing.assert_frame_equal(loaded.transform(tables), model.transform(tables))


def test_from_the_command_line(data, tmp_path):
    data.to_zarr(tmp_path / "in.zarr", zarr_format=2)
    paths = [str(tmp_path / name) for name in ("in.zarr", "model.zarr")]
    done = CliRunner().invoke(
        main, ["fit", "joint-nmf", *paths, "-k3", "--importance", '{"rna":2}']
    )
    assert done.exit_code == 0, done.output
    assert dfactor.load(paths[1]).importance == {"rna": 2}
