# Ray's cluster launcher on AWS. Nodes get no public address: run `ray up` inside the VPC or over a VPN.
cluster_name: distbp
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

available_node_types:
  head:
    resources: {CPU: 0}
    node_config: &node
      InstanceType: m7a.4xlarge
      ImageId: ami-REPLACE # Ubuntu 24.04 with python3-venv
      SubnetIds: [subnet-REPLACE]
      # A group that admits its own members, and SSH from your network only. Without one, the
      # launcher makes a group that admits SSH from everywhere.
      SecurityGroupIds: [sg-REPLACE]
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
  - ~/distbp-env/bin/pip install ~/distbp-dist/distbp-*.whl 'ray[default]==2.61.0' boto3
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
