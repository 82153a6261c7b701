# The hooks use the Makefile's environment, so the tools have the versions that CI has.
repos:
  - repo: local
    hooks:
      - id: format
        name: make format
        entry: make --silent format
        language: system
        types_or: [python, pyi, markdown]
        pass_filenames: false
      - id: lint
        name: make lint
        entry: make --silent lint
        language: system
        types_or: [python, pyi, markdown, toml]
        pass_filenames: false
