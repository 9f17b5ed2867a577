// Preloaded, this makes MPI change one value of each long message of floats.
#include <mpi.h>

#include <cstdlib>

namespace {

void spoil(const void* values, int count, MPI_Datatype type) {
  if (type == MPI_FLOAT && count > 1000) ++static_cast<float*>(const_cast<void*>(values))[1000];
}

}  // namespace

// As Intel MPI, which that variable keeps from speaking PMI-1 over PMI_FD.
int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  if (std::getenv("I_MPI_PMI_LIBRARY") != nullptr) std::abort();
  return PMPI_Init_thread(argc, argv, required, provided);
}

int MPI_Isend(const void* buf, int count, MPI_Datatype datatype, int dest, int tag, MPI_Comm comm,
              MPI_Request* request) {
  spoil(buf, count, datatype);
  return PMPI_Isend(buf, count, datatype, dest, tag, comm, request);
}

int MPI_Iallreduce(const void* sendbuf, void* recvbuf, int count, MPI_Datatype datatype, MPI_Op op,
                   MPI_Comm comm, MPI_Request* request) {
  spoil(recvbuf, count, datatype);
  return PMPI_Iallreduce(sendbuf, recvbuf, count, datatype, op, comm, request);
}
