-- The guard that keeps both logs append-only, and the hashes that show it if someone gets round the guard.

-- Only erase and prune set stepworker.retention. It is no privilege: without UPDATE or DELETE, which nobody but the
-- owner is granted, it opens nothing.
create function worker.refuse_change() returns trigger language plpgsql as $$
begin
    if tg_op = 'TRUNCATE' or tg_table_name <> 'job_events'
        or pg_catalog.current_setting('stepworker.retention', true) is distinct from 'on' then
        raise exception '% is append-only: % is refused', tg_table_name, tg_op
            using errcode = 'insufficient_privilege', hint = 'Only "worker erase" and "worker prune" remove anything.';
    end if;
    return null;
end $$;

create trigger append_only before update or delete or truncate on worker.job_events
    for each statement execute function worker.refuse_change();
create trigger append_only before update or delete or truncate on worker.operator_events
    for each statement execute function worker.refuse_change();
alter table worker.job_events enable always trigger append_only;
alter table worker.operator_events enable always trigger append_only;

-- JSON text holds no raw line break, so the parts cannot run into each other. The salt goes with the content when a
-- job is erased, so nobody can confirm a guess at that content from the digest.
create function worker.event_digest(salt uuid, input_state text, output_state text, error text, detail jsonb)
returns bytea language sql stable parallel safe
return sha256(convert_to(
    concat(salt, E'\n', input_state, E'\n', output_state, E'\n', to_json(error), E'\n', detail), 'UTF8'));

-- For a job's first event, "previous" is the workflow's name in UTF-8.
create function worker.event_hash(
    previous bytea, digest bytea, job_id bigint, seq integer, kind text, step_id text, visit integer, attempt integer,
    step_number integer, started_at timestamptz, finished_at timestamptz, actor text, role text, code_version text,
    version integer, next_step text, once text, outcome text, idempotency_key uuid, tool text
) returns bytea language sql stable parallel safe
return sha256(previous || digest || timestamptz_send(started_at) || timestamptz_send(finished_at) || convert_to(
    row(job_id, seq, kind, step_id, visit, attempt, step_number, actor, role, code_version, version, next_step, once,
        outcome, idempotency_key, tool)::text, 'UTF8'));

create function worker.operator_event_hash(
    previous bytea, seq bigint, kind text, at timestamptz, actor text, role text, reason text, detail jsonb
) returns bytea language sql stable parallel safe
return sha256(coalesce(previous, '') || timestamptz_send(at)
    || convert_to(row(seq, kind, actor, role, reason, detail)::text, 'UTF8'));

-- Called only by the functions that do what it records.
create function worker.log_operation(kind text, actor text, reason text, detail jsonb) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    last worker.operator_events;
    event worker.operator_events;
begin
    perform pg_advisory_xact_lock('worker.operator_events'::regclass::integer, 0);
    select * into last from worker.operator_events order by seq desc limit 1;
    event := (coalesce(last.seq, 0) + 1, kind, clock_timestamp(), coalesce(actor, session_user), session_user::text,
              reason, detail, null);
    event.hash := worker.operator_event_hash(
        last.hash, event.seq, event.kind, event.at, event.actor, event.role, event.reason, event.detail);
    insert into worker.operator_events select event.*;
end $$;
revoke all on function worker.log_operation from public;
