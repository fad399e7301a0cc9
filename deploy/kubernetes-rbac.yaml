# Read-only permissions for gpulse in one namespace: kubectl apply -n NAMESPACE -f kubernetes-rbac.yaml
# If gpulse runs in another namespace, add that `namespace` to the binding's subject and create the account there.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpulse
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpulse
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # The rest is optional. Logs explain a crash, and give the memory breakdown its figures.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # Events confirm that a probe killed a container.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # These distinguish an endpoint that is scaled to zero from one that is gone.
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpulse
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpulse
subjects:
  - kind: ServiceAccount
    name: gpulse
---
# Optional, and the only cluster-wide permission. With it, gpulse retires a deleted Node instead of paging for it.
# Delete the rest of this file if you cannot grant it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpulse-nodes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpulse-nodes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpulse-nodes
subjects:
  - kind: ServiceAccount
    name: gpulse
    namespace: inference  # set this to the account's namespace; `kubectl -n` does not change it
