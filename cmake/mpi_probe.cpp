// Shows whether the processes that mpiexec starts find each other.
#include <mpi.h>

#include <cstdio>

int main() {
  MPI_Init(nullptr, nullptr);
  int ranks = 1;
  MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  std::printf("world of %d\n", ranks);
  return MPI_Finalize();
}
