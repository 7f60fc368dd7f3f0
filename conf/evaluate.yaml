# The settings of `speechmc evaluate`. Values and their meanings: speechmc/config/evaluation.py.
defaults:
  - evaluation
  - sampler: collapsed
  - filter: adapted
  - _self_
  - experiment: null
  - override hydra/job_logging: none

hydra:
  output_subdir: null  # the sweep writes config.yaml itself, after checking that the run directory belongs to it
  callbacks:
    multirun:
      _target_: speechmc.cli.evaluate.Multirun
  job:
    name: evaluate
  help:
    template: |
      usage: speechmc evaluate [-m] [OVERRIDE ...]

      Sweep SNRs, noises and methods over a corpus, and watch the curves in TensorBoard.

        speechmc evaluate                                         the bundled corpus
        speechmc evaluate data.root=CORPUS 'snrs=[0,10]' 'methods=[collapsed,ar]'
        speechmc evaluate experiment=gibbs_table1 data.root=CORPUS
        speechmc evaluate hydra.run.dir=runs/mine                 start, or resume, in that directory
        speechmc evaluate -m sampler.chains=2,8                   a job for each value

      Config groups:

      $APP_CONFIG_GROUPS
      Settings:

      $CONFIG
      For Hydra's own flags: --hydra-help
