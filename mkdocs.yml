# For Zensical. `make docs` copies the pages to build/pages, where links between them work as they do in the repository.
site_name: hlo-export
docs_dir: build/pages
site_dir: build/site

theme:
  font: false # so that a page loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

nav:
  - Getting started:
      - Overview: README.md
      - docs/tutorial.md
      - docs/tasks.md
      - docs/troubleshooting.md
      - docs/from-litert-torch.md
      - docs/from-torch-xla.md
      - All pages: docs/index.md
  - Guides:
      - Exporting:
          - docs/dynamic-shapes.md
          - docs/models-and-inputs.md
          - docs/branches-and-loops.md
          - docs/state.md
          - docs/methods.md
          - docs/training.md
          - docs/generation.md
          - docs/command-line.md
      - On a device:
          - docs/tflite.md
          - docs/quantization.md
          - docs/int4.md
          - docs/gpu.md
          - docs/apps.md
      - With StableHLO:
          - docs/serving.md
          - docs/forms.md
          - docs/torch-compile.md
          - docs/importing.md
          - docs/composites.md
  - Reference:
      - docs/api.md
      - docs/commands.md
      - docs/models.md
      - docs/operators.md
      - docs/performance.md
      - docs/format.md
      - CHANGELOG.md
  - Internals:
      - docs/architecture.md
      - docs/glossary.md
      - CONTRIBUTING.md
