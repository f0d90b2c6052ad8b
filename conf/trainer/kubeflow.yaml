# For a PyTorchJob whose pods run one rank each. Lightning cannot detect it.
defaults:
  - default

devices: 1
num_nodes: ${oc.decode:${oc.env:WORLD_SIZE}}
plugins:
  - _target_: lightning.pytorch.plugins.environments.KubeflowEnvironment
