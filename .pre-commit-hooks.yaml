- id: portproof
  name: portproof, against the lock
  description: Fail unless the PyTorch port still computes and learns what its portproof.lock holds.
  entry: portproof compare --locked
  args: ["."]
  language: system # the port needs your own PyTorch and packages
  files: \.(py|toml|lock|npy)$
  pass_filenames: false
