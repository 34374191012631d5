# Every key, with its type and default, is in jobs/plan/config.py.
defaults:
  - genbatch_schema
  - _self_
  - modality: null
  - bot_task: auto
  - topology: null
  - model: null
  - platform: cpu # The detected platform replaces this.
