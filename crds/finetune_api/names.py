"""Names that the operator, the trainer and users' tools agree on."""

RELEASE = "0.4.0"
GROUP = "finetune.dev"
VERSION = "v1"
API_VERSION = f"{GROUP}/{VERSION}"
JOB_PLURAL = "finetunejobs"
RUNTIME_PLURAL = "finetuneruntimes"

JOB_LABEL = f"{GROUP}/job"
JOB_UID_LABEL = f"{GROUP}/job-uid"
ATTEMPT_LABEL = f"{GROUP}/attempt"
NODE_LABEL = f"{GROUP}/node"
# Any pod of an elastic job may become its node 0.
ELASTIC_LABEL = f"{GROUP}/elastic"
GRID_LABEL = f"{GROUP}/grid"

MODEL_FOLDER, ADAPTER_FOLDER = "model", "adapter"
SETTINGS_FILE, RECORD_FILE, HISTORY_FILE = "finetune.json", ".finetune-run.json", "history.jsonl"
PROJECT_MOUNT = "/finetune-project"
# No cluster has it. `finetune run --device auto` asks for it on a Mac.
APPLE_GPU = "apple.com/gpu"
TRAINER_CONTAINER = "trainer"
MASTER_PORT = 29500
PROGRESS_PORT = 29501
PROGRESS_PATH, ORDER_PATH = "/progress", "/order"

ASSIGNMENT_VARIABLE = "FINETUNE_ASSIGNMENT"
# A launcher takes only orders that come with this token. Without one, it ends with its first attempt.
TOKEN_VARIABLE = "FINETUNE_LAUNCHER_TOKEN"
SCRIPT_VARIABLE_PREFIX = "FINETUNE_SCRIPT_"
# A pod leaves these two unset. Nodes that share one machine need a place each.
PROGRESS_ADDRESS_VARIABLE = "FINETUNE_PROGRESS_ADDRESS"
OUTCOME_FILE_VARIABLE = "FINETUNE_OUTCOME_FILE"
# Outside a pod, nothing else ends a process whose parent was killed.
PARENT_PID_VARIABLE = "FINETUNE_PARENT_PID"
# A copy of each variable that comes from a Secret has this prefix, so that the pod knows what to hide.
SECRET_VARIABLE_PREFIX = "FINETUNE_SECRET_"
MOUNTED_SECRETS_VARIABLE = "FINETUNE_MOUNTED_SECRETS"
# Outside a pod, no kubelet enforces the grace period or removes the node's files.
GRACE_SECONDS_VARIABLE = "FINETUNE_GRACE_SECONDS"
# Outside a pod, the folder that stands for PROJECT_MOUNT.
PROJECT_FOLDER_VARIABLE = "FINETUNE_PROJECT_FOLDER"
# With a `CheckRequest` in it, the ranks of a recipe try the job out, and do not train.
CHECK_VARIABLE = "FINETUNE_CHECK"

RESERVED_VARIABLES = (
    "WORLD_SIZE",
    "RANK",
    "LOCAL_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "PET_NNODES",
    "PET_NPROC_PER_NODE",
    "PET_NODE_RANK",
    "PET_MASTER_ADDR",
    "PET_MASTER_PORT",
    "FINETUNE_JOB",
    "FINETUNE_ATTEMPT",
    "FINETUNE_OUTPUT",
    ASSIGNMENT_VARIABLE,
    PROGRESS_ADDRESS_VARIABLE,
    OUTCOME_FILE_VARIABLE,
)
