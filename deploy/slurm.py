"""Runs a dfactor command on SLURM workers. Needs dask-jobqueue and cryptography.

python deploy/slurm.py --queue short --jobs 8 -- fit pca in.zarr model.zarr -k 50
"""

from pathlib import Path

import click
from dask_jobqueue import SLURMCluster
from distributed import Client

from dfactor.cli import main as dfactor


@click.command()
@click.option("--queue", help="The SLURM partition.")
@click.option("--jobs", default=4, show_default=True)
@click.option("--cores", default=8, show_default=True, help="Of each job.")
@click.option("--memory", default="32GB", show_default=True, help="Of each job.")
@click.option("--walltime", default="04:00:00", show_default=True)
@click.option("--host", help="This machine's address, as the compute nodes reach it.")
@click.argument("command", nargs=-1, required=True)
def main(jobs, host, command, **job):
    """Run COMMAND from a folder that the compute nodes share."""
    with (
        SLURMCluster(
            **job,
            processes=1,
            security=True,  # Certificates for this run alone: other users share these nodes.
            shared_temp_directory=Path.cwd(),
            scheduler_options={"host": host, "dashboard_address": "127.0.0.1:0"},
            worker_extra_args=["--dashboard-address", "127.0.0.1:0"],
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=jobs)
        client.wait_for_workers(1)
        dfactor(command, "dfactor")


if __name__ == "__main__":
    main()
