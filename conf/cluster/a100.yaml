# Rates are from the data sheet, and links are taken at 80 to 90% of theirs. The efficiency and the times are guesses.
name: A100
devices_per_node: 8
memory_gib: 80
peak_tflops: 312
float32_share: 0.0625 # 0.5 if you turn TF32 on
efficiency: 0.65
memory_gigabytes_per_second: 2039
node_link: {gigabytes_per_second: 240, microseconds: 20}
network: {gigabytes_per_second: 22, microseconds: 50} # one 200 Gb/s card for each GPU
host_link: {gigabytes_per_second: 22, microseconds: 10}
layer_microseconds: 100
task_microseconds: 1000
message_microseconds: 200
step_microseconds: 10000
