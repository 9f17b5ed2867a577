# All that the build and the quick tests need. `make run` and `make test` install it into .deps/.
name: ddp_mnist
channels: [conda-forge]
dependencies:
  - binutils
  - cli11>=2.1
  - cmake>=3.22
  - cxx-compiler
  - fmt
  - giflib
  - gmock
  - gtest
  - libarchive>=3.4
  - libcurl
  - libdeflate
  - libhwy>=1.0.3
  - libjpeg-turbo
  - libpng
  - libtiff
  - libutf8proc
  - libwebp-base
  - mpich>=4
  - ninja
  - nlohmann_json>=3.9
  - openssl
  - tomlplusplus>=3.3
  - zlib
