- id: ckptguard
  name: ckptguard check
  description: Reject asserts in the code that reads checkpoints.
  entry: ckptguard check
  language: python
  # The whole boundary every time: a change of settings, or a deleted file, affects files that the commit leaves alone.
  pass_filenames: false
  always_run: true

- id: ckptguard-fix
  name: ckptguard fix
  description: Turn asserts in the code that reads checkpoints into raises.
  entry: ckptguard fix
  language: python
  types: [python]
  require_serial: true
