# Rates are from the data sheet, and links are taken at 80 to 90% of theirs. The efficiency and the times are guesses.
name: H100
devices_per_node: 8
memory_gib: 80
peak_tflops: 989
float32_share: 0.068 # 0.5 if you turn TF32 on
efficiency: 0.55
memory_gigabytes_per_second: 3350
node_link: {gigabytes_per_second: 360, microseconds: 20}
network: {gigabytes_per_second: 45, microseconds: 50} # one 400 Gb/s card for each GPU
host_link: {gigabytes_per_second: 45, microseconds: 10}
layer_microseconds: 100
task_microseconds: 1000
message_microseconds: 200
step_microseconds: 10000
