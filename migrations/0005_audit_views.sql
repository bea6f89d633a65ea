-- Views that answer an auditor's questions in psql. They only rearrange the two logs; docs/audit.md has queries.

create view worker.attempts as
select e.job_id, e.seq, j.workflow, j.key, e.step_id, e.visit, e.attempt, e.kind as result, e.actor as worker,
    e.code_version, e.started_at, e.finished_at, e.once, e.outcome, e.idempotency_key, e.error
from worker.job_events e join worker.jobs j on j.id = e.job_id
where e.kind in ('succeeded', 'failed', 'lost', 'interrupted');
comment on view worker.attempts is 'Each attempt that has ended, with the worker and code version that ran it.';

create view worker.tool_calls as
select c.job_id, c.seq, j.workflow, j.key, c.step_id, c.visit, c.attempt, c.tool, c.actor as worker, c.code_version,
    c.finished_at as called_at, r.finished_at as ended_at,
    case when j.salt is null then 'erased' when r.kind = 'tool_returned' then 'returned'
        when r.kind = 'tool_failed' then 'failed' else 'unknown' end as result,
    c.detail -> 'attached' as attached_before, r.detail -> 'attached' as attached_after, r.error
from worker.job_events c join worker.jobs j on j.id = c.job_id
left join worker.job_events r
    on r.job_id = c.job_id and r.kind in ('tool_returned', 'tool_failed') and r.detail -> 'call' = to_jsonb(c.seq)
where c.kind = 'tool_called';
comment on view worker.tool_calls is 'Each ctx.tool call. Its result is "unknown" while it runs, or if its worker died.';

create view worker.signals as
select e.job_id, e.seq, j.workflow, j.key, coalesce(e.detail ->> 'step', e.step_id) as step_id,
    e.kind = 'signalled' as accepted, e.finished_at as at, e.actor, e.role, e.detail -> 'payload' as payload,
    e.detail ->> 'reason' as reason, e.error as refusal
from worker.job_events e join worker.jobs j on j.id = e.job_id
where e.kind in ('signalled', 'signal_refused');
comment on view worker.signals is 'Who answered which wait, and with what. The actor is a claim; the role is not.';

-- A late result is on record, but it changed nothing.
create view worker.state_changes as
select e.job_id, e.seq, j.workflow, j.key, e.kind, e.step_id, e.attempt, e.finished_at as at, e.actor, f.field,
    e.input_state -> f.field as old_value, e.output_state -> f.field as new_value
from worker.job_events e join worker.jobs j on j.id = e.job_id
cross join jsonb_object_keys(e.input_state || e.output_state) as f (field)
where e.kind <> 'late' and e.input_state -> f.field is distinct from e.output_state -> f.field;
comment on view worker.state_changes is 'Each top-level field of a state that a step or a person changed.';

create view worker.doubts as
select j.id as job_id, j.workflow, j.key, j.status, j.step_id, (j.doubt ->> 'attempt')::integer as attempt,
    j.doubt ->> 'worker' as worker, (j.doubt ->> 'started_at')::timestamptz as started_at, j.stopped_at,
    j.idempotency_key, j.doubt ->> 'error' as error
from worker.jobs j where j.doubt is not null;
comment on view worker.doubts is 'Each once attempt of which nobody knows yet whether it took effect.';

create view worker.operator_actions as
select o.at, o.kind, o.actor, o.role, o.reason, null::bigint as job_id, o.detail from worker.operator_events o
union all
select e.finished_at, e.kind, e.actor, e.role, e.detail ->> 'reason', e.job_id, e.detail - 'reason'
from worker.job_events e where e.kind in ('cancelled', 'resolved', 'resolve_refused', 'replayed', 'forked');
comment on view worker.operator_actions is 'What people did, from both logs, apart from enqueueing and signalling.';
create index job_events_by_people on worker.job_events (finished_at)
    where kind in ('cancelled', 'resolved', 'resolve_refused', 'replayed', 'forked');
create index operator_events_by_time on worker.operator_events (at);

create view worker.subject_events as
select s.subject, j.workflow, j.key, e.job_id, e.seq, e.kind, e.step_id, e.attempt, e.tool, e.finished_at as at,
    e.actor, e.role, e.input_state, e.output_state, e.error, e.detail
from worker.job_subjects s join worker.jobs j on j.id = s.job_id join worker.job_events e on e.job_id = s.job_id;
comment on view worker.subject_events is 'Every event of every job that holds a subject''s data, or once did.';

-- Lets the console record that someone looked at masked fields, also under a role that can write nothing else.
create function worker.log_reveal(job_id bigint, fields text[], actor text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if job_id is null or fields is null or length(actor) > 200 or length(fields::text) > 20000 then
        raise exception 'a reveal names a job, its fields (20000 characters at most) and an actor (200 at most)'
            using errcode = 'invalid_parameter_value';
    end if;
    perform worker.log_operation('revealed', actor, null, jsonb_build_object('job', job_id, 'fields', fields));
end $$;
comment on function worker.log_reveal is 'Records that someone was shown these sensitive fields of a job.';
revoke all on function worker.log_reveal from public;
