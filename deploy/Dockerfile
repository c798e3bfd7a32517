# From the repository's root: docker build -f deploy/Dockerfile -t dfactor .
FROM python:3.13-slim

COPY . /src
RUN pip install --no-cache-dir "/src[s3,omics,netcdf,plot]" \
    && rm -r /src \
    && dfactor compile \
    && useradd --uid 1000 --create-home dfactor

# The root file system may be read-only, and the user may be another.
ENV NUMBA_CACHE_DIR=/tmp/numba MPLCONFIGDIR=/tmp/matplotlib
USER 1000
WORKDIR /home/dfactor
CMD ["dfactor", "--help"]
