"""A stateful Azure on loopback: Entra, Resource Manager, run history and blobs. Its jobs are real processes.

Replies follow the examples in Azure/azure-rest-api-specs. It shows what muster and the SDKs do, not what Azure does.
"""
