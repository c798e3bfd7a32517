# A scheduler and workers that speak only TLS, and publish no port. See docs/deployment.md.
name: dfactor

x-node: &node
  image: dfactor
  build: {context: .., dockerfile: deploy/Dockerfile}
  user: ${DFACTOR_USER:?set it to the uid:gid that owns deploy/tls and the data}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    DASK_CONFIG: /tls/dask.yaml
  volumes:
    - ./tls:/tls:ro
    - ${DFACTOR_DATA:?set it to the folder that holds the stores}:/data
    - /tmp # On disk, not in memory: spilled blocks go here.

services:
  scheduler:
    <<: *node
    command: dask scheduler --protocol tls --port 8786 --dashboard-address 127.0.0.1:8787
    restart: unless-stopped

  worker:
    <<: *node
    command: >-
      dask worker tls://scheduler:8786 --nthreads 2 --memory-limit 4GB
      --dashboard-address 127.0.0.1:0
    restart: unless-stopped
    depends_on: [scheduler]
    deploy: {replicas: 2}

  client:
    <<: *node
    profiles: [client]
    entrypoint: [dfactor]
    working_dir: /data
    depends_on: [worker]
