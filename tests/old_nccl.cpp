// A system's old copy of libnccl.so.2.
extern "C" int ncclGetVersion(int* version) {
  *version = 2804;
  return 0;
}
