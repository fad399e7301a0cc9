# Read-only rights for gpulse in one namespace: kubectl apply -n NAMESPACE -f kubernetes-rbac.yaml
# If gpulse runs in another namespace, add that `namespace` to the binding's subject and make the account there.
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
  # The rest is optional. Logs explain a crash, and give the memory ledger its figures.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # Events confirm that a probe killed a container.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # These tell an endpoint that is scaled to zero from one that is gone.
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
# Optional, and the only right beyond the namespace: a Node that is deleted retires, and pages nobody.
# Delete from here on if you may not grant it.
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
    namespace: inference  # change it to the account's: `kubectl -n` does not
