# The Nomad ACL policy of allocnet's daemon.

# The status of one alloc. Nomad hides the allocs of a namespace that is left out.
namespace "*" {
  capabilities = ["read-job"]
}

# The list of one node's allocs.
node {
  policy = "read"
}
