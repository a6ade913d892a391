- id: regraft-scan
  name: regraft scan
  description: Find the upstream releases that break this project.
  entry: regraft scan
  args: [.]
  language: python
  # A changed range or guard affects files that did not change, so the whole project is read.
  pass_filenames: false
  files: (\.(py|ipynb|ya?ml|json|sh|bash|zsh|slurm|sbatch|pbs|mk|toml|cfg|txt|in)|[Mm]akefile)$
