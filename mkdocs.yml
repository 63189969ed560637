site_name: Evenfeed
use_directory_urls: false  # so that the site can be opened from a folder
exclude_docs: "*.py"
theme:
  name: readthedocs

nav:
  - index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/pretraining.md
      - guides/conversations.md
      - guides/embeddings.md
      - guides/images-and-audio.md
      - guides/tables.md
      - guides/rl.md
      - guides/scoring.md
      - guides/cleaning.md
      - guides/meshes.md
      - guides/speed.md
      - from-datasets.md
  - Ideas:
      - ideas.md
  - Reference:
      - stages.md
      - api.md
      - laws.md
      - warnings.md
      - files.md
      - distributed.md
      - GlobalBatch: global-batch.md
      - Steering: steering.md
      - frameworks.md
      - storage.md
      - The command: command.md
      - benchmarks.md
  - Extending:
      - writing-a-stage.md
      - architecture.md

# Under --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_examples.py]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
