site_name: jaxtraj
site_description: Robot demonstration datasets as training batches for JAX
strict: true
use_directory_urls: false # So that the pages also open from a folder.
extra_css: [site.css]
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, examples, jaxtraj]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: examples/*

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 4

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_symbol_type_heading: true
            show_source: false
            show_bases: false
            show_overloads: false
            separate_signature: true
            line_length: 80
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            docstring_section_style: list
            # Private names, and those that only JAX and jaxtraj itself call.
            filters: ["!^_", "^__(getitem|call)__$", "!^(tree_flatten|tree_unflatten|within)$"]

nav:
  - Home: index.md
  - Begin:
      - start.md
      - migrating.md
      - openpi.md
  - Open a dataset:
      - loading.md
      - formats.md
      - recordings.md
      - own-data.md
      - checking-data.md
      - curating.md
      - episodes.md
  - Train:
      - batches.md
      - normalisation.md
      - mixing.md
      - recipes.md
      - rollout.md
  - Scale up:
      - speed.md
      - large-data.md
      - devices.md
      - saving.md
      - clusters.md
      - scale.md
  - Look up:
      - api.md
      - benchmarks.md
      - changelog.md
      - architecture.md
