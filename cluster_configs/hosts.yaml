# Ray's cluster launcher on your own hosts. Ray listens on all their interfaces, so they must be on
# a private network or behind a firewall that admits only each other, and your SSH.
cluster_name: distbp
max_workers: 2

provider:
  type: local
  head_ip: 10.0.0.1
  worker_ips: [10.0.0.2, 10.0.0.3]

auth:
  ssh_user: REPLACE

# Made on your machine, as docs/clusters.md says.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/distbp-dist: ./dist

setup_commands:
  - chmod 600 ~/.ray/auth_token
  - python3 -m venv ~/distbp-env
  - ~/distbp-env/bin/pip install ~/distbp-dist/distbp-*.whl 'ray[default]==2.61.0'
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
