"""Handwritten digits from a Zarr store, through a local cluster, to labelled results.

Run ``make demo``, or ``python examples/demo.py FOLDER``. The data is scikit-learn's copy of the
UCI optical digits (Alpaydin and Kaynak, 1998).
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import xarray as xr
from distributed import Client
from sklearn.datasets import load_digits

import dfactor


def main(folder):
    digits = load_digits()
    pixels = xr.DataArray(
        digits.images, {"digit": ("image", digits.target)}, ("image", "y", "x"), "ink"
    )
    pixels.chunk(image=256).to_zarr(folder / "digits.zarr", mode="w", zarr_format=2)

    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ):
        ink = dfactor.open(folder / "digits.zarr")
        for name, model in {"pca": dfactor.PCA(10), "nmf": dfactor.NMF(10)}.items():
            model.fit(ink, dim="image").save(folder / f"{name}.zarr", overwrite=True)
            scores = model.transform(ink).rename("scores")
            scores.to_zarr(folder / f"{name}-scores.zarr", mode="w", zarr_format=2)
            misfit = ((ink - model.inverse_transform(scores)) ** 2).sum() / (ink**2).sum()
            print(f"{model}: relative error {float(misfit) ** 0.5:.3f}, passes {model.n_passes_}")

    draw(folder)
    print(f"The models, their scores and digits.png are in {folder}")


def draw(folder):
    figure = plt.figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[1, 1.2])
    scores, axis = xr.open_zarr(folder / "pca-scores.zarr").scores.load(), left.subplots()
    dots = axis.scatter(scores[:, 0], scores[:, 1], 6, scores.digit, cmap="tab10")
    axis.set(title="PCA scores", xlabel="component 0", ylabel="component 1")
    axis.legend(*dots.legend_elements(), loc="center left", bbox_to_anchor=(1, 0.5), title="digit")
    for panel, name in zip(right.subfigures(2), ("pca", "nmf"), strict=True):
        panel.suptitle(f"{name.upper()} components")
        components = xr.open_zarr(folder / f"{name}.zarr").components
        for axis, image in zip(panel.subplots(2, 5).flat, components, strict=True):
            axis.imshow(image, cmap="RdBu_r", vmin=-0.45, vmax=0.45)
            axis.set(xticks=[], yticks=[])
    figure.savefig(folder / "digits.png", dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
