// What MPI's transports are told before they start. Left alone, UCX tries every interface, and
// fails on one that does not join the nodes. What the user has set always stays.
#pragma once

#include <set>

#include "engine/core/files.h"
#include "engine/launch/environment.h"

namespace ddp {

// Where nothing shows which interface joins the nodes: all but the bridges of containers and
// virtual machines, with commas between. Empty if there is no such bridge.
std::string all_but_bridges(std::set<std::string> interfaces);

// The variables that restrict MPI to those interfaces. None where there is InfiniBand.
Environment network_settings(const Environment& environment, const std::string& interfaces,
                             const fs::path& root = "/");

// The variables that let the ranks start with what is free in /dev/shm. Throws if too little is.
Environment shared_memory_settings(const Environment& environment, int ranks, double free_bytes);

// Sets both kinds. `address` is this host's on the network that joins the ranks, if that is known.
// Returns the interfaces that MPI was restricted to, if any.
std::string prepare_mpi(const std::string& address, int ranks);

}  // namespace ddp
