_target_: lightning.pytorch.Trainer
accelerator: auto # CUDA if there is a GPU for every rank, else the CPU
devices: 2
num_nodes: 1
precision: 32-true
max_steps: 600
accumulate_grad_batches: 1
gradient_clip_val: 1.0
log_every_n_steps: 10
num_sanity_val_steps: 0 # a full validation precedes training
enable_checkpointing: true
enable_progress_bar: true
enable_model_summary: false
default_root_dir: ${hydra:runtime.output_dir}
