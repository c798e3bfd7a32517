#!/bin/sh
# Makes a private authority, and one certificate that the client, scheduler and workers share.
# Usage: make-certificates.sh FOLDER
set -eu
umask 077
mkdir "$1"
cd "$1"
key="-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
# shellcheck disable=SC2086
openssl req -x509 $key -days 365 -subj /CN=dfactor-authority -keyout ca.key -out ca.crt \
    -addext keyUsage=critical,keyCertSign
# shellcheck disable=SC2086
openssl req -x509 $key -days 365 -subj /CN=dfactor -keyout tls.key -out tls.crt \
    -CA ca.crt -CAkey ca.key -addext basicConstraints=critical,CA:FALSE
rm ca.key # Nobody can sign another certificate.

# Dask reads this file if DASK_CONFIG names it. TLS_FOLDER is where the files will be mounted.
at=${TLS_FOLDER:-$PWD}
cat > dask.yaml <<END
distributed:
  comm:
    require-encryption: true
    default-scheme: tls
    tls:
      ca-file: "$at/ca.crt"
      client: &identity {cert: "$at/tls.crt", key: "$at/tls.key"}
      scheduler: *identity
      worker: *identity
END
