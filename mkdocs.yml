site_name: jaxnorm
theme:
  name: material
  font: false
nav:
  - index.md
  - api.md
  - docstrings.md
  - training.md
  - recipes.md
  - porting.md
  - deployment.md
  - export.md
  - gradients.md
  - accuracy.md
  - performance.md
  - benchmark.md
  - accelerators.md
  - h100.md
  - contributing.md
  - compiled.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_source: false
markdown_extensions:
  - pymdownx.superfences
