# A Slurm job with one GPU for each job of a multirun. It requires the `slurm` extra:
#   speechmc evaluate -m hydra/launcher=slurm hydra.launcher.partition=gpu seed=0,1,2
defaults:
  - submitit_slurm

name: speechmc
gpus_per_node: 1
cpus_per_task: 4
mem_gb: 16
timeout_min: 240
max_num_timeout: 3  # a job that times out is requeued, and resumes from its run directory
