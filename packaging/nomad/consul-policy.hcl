# The Consul ACL policy of `allocnet daemon --consul`: list and deregister the agent's services.
service_prefix "" {
  policy = "write"
}
