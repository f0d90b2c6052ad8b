# One rank a core, over gloo on one machine. Cores differ widely, so plan with a measured profile.
# The latency and the host's times are those of four ranks on two shared cores.
name: CPU core
devices_per_node: 64
memory_gib: 8
peak_tflops: 0.08
efficiency: 0.6
memory_gigabytes_per_second: 10
node_link: {gigabytes_per_second: 1, microseconds: 1000}
network: {gigabytes_per_second: 1, microseconds: 1000}
layer_microseconds: 300
task_microseconds: 1000
message_microseconds: 300
step_microseconds: 35000
