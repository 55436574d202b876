# Ray's cluster launcher on Google Cloud. Nodes get no public address: run `ray up` inside the VPC
# or over a VPN, and give the subnet Cloud NAT for installing packages.
cluster_name: distbp
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: REPLACE
  region: us-central1
  availability_zone: us-central1-a
  use_internal_ips: true

auth:
  ssh_user: ubuntu

available_node_types:
  head:
    resources: {CPU: 0}
    node_config: &node
      machineType: c3d-standard-16
      networkInterfaces:
        - subnetwork: projects/REPLACE/regions/us-central1/subnetworks/REPLACE
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/REPLACE/global/images/REPLACE # Ubuntu 24.04 with python3-venv
  worker:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config: *node
head_node_type: head

# Made on your machine, as docs/clusters.md says.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/distbp-dist: ./dist

setup_commands:
  - chmod 600 ~/.ray/auth_token
  - python3 -m venv ~/distbp-env
  - ~/distbp-env/bin/pip install ~/distbp-dist/distbp-*.whl 'ray[default]==2.61.0' google-api-python-client cryptography
  - >-
    grep -q distbp-env ~/.bashrc || echo
    'export PATH=~/distbp-env/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0' >>~/.bashrc

head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
