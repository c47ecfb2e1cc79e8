# A patch that teaches Argo CD about both kinds. Never `kubectl apply` it, which would remove Argo CD's other settings.
# Argo CD gives these scripts no string and no math library.
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations.health.finetune.dev_FineTuneJob: |
    local os = require("os")

    local NEEDS_A_PERSON = {
      ChangeNotApplied = true, InvalidSpec = true, NotAllowed = true, QueueUnavailable = true, RuntimeUnusable = true,
    }
    -- A refusal may pass by itself, as with a full quota. One that does not has no deadline to end it.
    local REFUSAL_SECONDS = 600

    local function health(status, message)
      return {status = status, message = message}
    end

    local function cause_of(status)
      for _, condition in ipairs(status.conditions or {}) do
        if condition.type == "Running" then
          return condition
        end
      end
    end

    local function quotient(dividend, divisor)
      return (dividend - dividend % divisor) / divisor
    end

    local function duration(seconds)
      if seconds < 60 then
        return seconds .. " s"
      end
      local minutes = quotient(seconds + 30, 60)
      if minutes < 60 then
        return minutes .. " min"
      end
      return quotient(minutes, 60) .. " h " .. minutes % 60 .. " min"
    end

    local function progress_of(status)
      local progress = status.progress
      local text = "Step " .. progress.step
      if progress.totalSteps > 0 and progress.totalSteps >= progress.step then
        text = text .. " of " .. progress.totalSteps
      end
      if (progress.etaSeconds or 0) > 0 then
        text = text .. ", about " .. duration(progress.etaSeconds) .. " left"
      end
      if status.restarts > 0 then
        text = text .. ", after " .. status.restarts .. (status.restarts == 1 and " restart" or " restarts")
      end
      return text .. "."
    end

    -- Timestamps compare as text. Argo CD formats a given time in its own zone, so the time is shifted to read as UTC.
    local function is_refused_for_long(status)
      local attempts = status.attempts or {}
      local limit = os.date("%Y-%m-%dT%H:%M:%SZ", os.time(os.date("!*t")) - REFUSAL_SECONDS)
      return #attempts > 0 and attempts[#attempts].startTime < limit
    end

    local status = obj.status or {}
    local cause = cause_of(status)
    local is_current = cause ~= nil and status.observedGeneration == obj.metadata.generation

    -- Argo CD asks about a deleted job only if it is a hook. A deletion raises the generation and freezes the status.
    if obj.metadata.deletionTimestamp then
      if status.phase ~= "Complete" and status.phase ~= "Failed" then
        return health("Degraded", "The job was deleted before it finished.")
      end
    elseif not is_current then
      return health("Progressing", "The operator has not seen this version of the job yet.")
    end

    local explained = cause.reason .. ": " .. cause.message
    if status.phase == "Complete" then
      return health("Healthy", cause.message)
    end
    if status.phase == "Failed" or NEEDS_A_PERSON[cause.reason] then
      return health("Degraded", explained)
    end
    if cause.reason == "PodRefused" and is_refused_for_long(status) then
      return health("Degraded", explained)
    end
    if status.phase == "Suspended" and cause.reason == "Suspended" then
      return health("Suspended", cause.message)
    end
    if status.phase == "Running" and status.progress then
      return health("Progressing", progress_of(status))
    end
    return health("Progressing", explained)

  resource.customizations.health.finetune.dev_FineTuneRuntime: |
    -- A runtime has no status. What keeps a job from using it shows in the health of that job.
    local role = obj.spec.default and "The default runtime" or "A runtime"
    local device = obj.spec.accelerator or "the CPU"
    return {status = "Healthy", message = role .. " for " .. device .. ", with the image " .. obj.spec.image .. "."}

  resource.customizations.actions.finetune.dev_FineTuneJob: |
    discovery.lua: |
      local status = obj.status or {}
      local is_suspended = obj.spec.suspend == true
      local is_current = status.observedGeneration == obj.metadata.generation
      local is_finished = (status.phase == "Complete" or status.phase == "Failed") and is_current
      return {
        suspend = {disabled = is_suspended or is_finished, displayName = "Suspend", iconClass = "fa fa-fw fa-pause"},
        resume = {disabled = not is_suspended, displayName = "Resume", iconClass = "fa fa-fw fa-play"},
      }
    definitions:
      - name: suspend
        action.lua: |
          obj.spec.suspend = true
          return obj
      - name: resume
        action.lua: |
          -- Removed and not set to false, so that the job is again as Git has it.
          obj.spec.suspend = nil
          return obj
