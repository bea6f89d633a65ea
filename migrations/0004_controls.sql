-- The kill switch, limits, and the view that says why a job is not running.

-- Every name that a step has or had, in any published version.
create function worker.step_names(workflow text, step text) returns setof text language sql stable strict rows 1
begin atomic
    select jsonb_array_elements_text(s.node -> 'names')
    from worker.workflows w cross join jsonb_array_elements(w.graph -> 'steps') as s (node)
    where w.name = workflow and s.node -> 'names' ? step;
end;

-- A deploy that renames a step does not lift its pause.
create view worker.paused_steps as
select p.workflow, p.step_id from worker.pauses p
union
select p.workflow, worker.step_names(p.workflow, p.step_id) from worker.pauses p;

-- Every statement that starts an attempt calls this first. The lock lasts until it commits, and pause takes the same
-- lock exclusively. Being volatile, the function reads with a snapshot taken after the lock. So a start either
-- commits before pause returns, or sees the pause.
create function worker.pauses_in_force() returns table (workflow text, step_id text) language plpgsql rows 1 as $$
begin
    perform pg_catalog.pg_advisory_xact_lock_shared('worker.pauses'::regclass::integer, 0);
    if exists (select from worker.pauses) then
        return query select * from worker.paused_steps;
    end if;
end $$;

create view worker.running_attempts as
select j.id as job_id, j.workflow, j.step_id, j.attempt, j.worker, j.started_at,
    exists (select from worker.job_events e where e.job_id = j.id and e.seq = j.seq and e.kind = 'tool_paused') as held
from worker.jobs j
where j.status = 'running' and j.started_at is not null;
comment on view worker.running_attempts is 'Open attempts. "held": stopped by a pause before a tool call.';

create function worker.pause(
    workflow text default null, step text default null, actor text default null, reason text default null
) returns setof worker.running_attempts language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
#variable_conflict use_variable
begin
    -- A misspelt kill switch must not seem to work.
    if workflow is not null and exists (select from worker.workflows) and not (case
        when step is not null then exists (select from worker.step_names(workflow, step))
        else exists (select from worker.workflows w where w.name = workflow)
            or exists (select from worker.jobs j where j.workflow = workflow)
    end) then
        raise exception 'nothing was paused: no worker has published %', concat_ws(' ', workflow, 'step ' || step)
            using errcode = 'invalid_parameter_value';
    end if;
    perform set_config('synchronous_commit', 'on', true) where current_setting('synchronous_commit') = 'off';
    perform pg_advisory_xact_lock('worker.pauses'::regclass::integer, 0);
    insert into worker.pauses values (workflow, step, clock_timestamp(), coalesce(actor, session_user), reason)
        on conflict do nothing;
    perform worker.log_operation('paused', actor, reason, jsonb_build_object('workflow', workflow, 'step', step));
    return query select a.* from worker.running_attempts a
        where (workflow is null or a.workflow = workflow) and (step is null or a.step_id = step) order by a.job_id;
end $$;
comment on function worker.pause is 'Once committed, no attempt in this scope starts. Returns those still running.';

create function worker.resume(
    workflow text default null, step text default null, actor text default null, reason text default null
) returns boolean language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
#variable_conflict use_variable
begin
    delete from worker.pauses p where p.workflow is not distinct from workflow and p.step_id is not distinct from step;
    if not found then
        return false;
    end if;
    perform worker.log_operation('resumed', actor, reason, jsonb_build_object('workflow', workflow, 'step', step));
    perform worker.notify('queued');
    return true;
end $$;
comment on function worker.resume is 'Lifts the pause of exactly this scope. Returns whether there was one.';

create view worker.limits_in_force as
select l.name, coalesce(l.override_rate, l.rate) as rate, coalesce(l.override_per, l.per) as per,
    coalesce(l.override_concurrency, l.concurrency) as concurrency,
    num_nonnulls(l.override_rate, l.override_per, l.override_concurrency) > 0 as overridden
from worker.limits l;
comment on view worker.limits_in_force is 'Each limit with an operator''s override applied.';

create function worker.override_limit(
    name text, rate integer default null, per double precision default null, concurrency integer default null,
    actor text default null, reason text default null
) returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
#variable_conflict use_variable
begin
    if rate < 0 or concurrency < 0 or not (per > 0 and per <= 3.2e9) then
        raise exception 'rate and concurrency must be 0 or more, and per between 0 and 100 years'
            using errcode = 'invalid_parameter_value';
    end if;
    update worker.limits l set override_rate = rate, override_per = per, override_concurrency = concurrency
    where l.name = name;
    if not found then
        raise exception 'no worker has published a limit named "%"', name using errcode = 'invalid_parameter_value';
    end if;
    perform worker.log_operation('limit_overridden', actor, reason,
        jsonb_build_object('limit', name, 'rate', rate, 'per', per, 'concurrency', concurrency));
    perform worker.notify('scheduled');
end $$;
comment on function worker.override_limit is 'Replaces a limit''s numbers. Null gives back what the code declares.';

revoke all on function worker.pause, worker.resume, worker.override_limit from public;

create view worker.unfinished as
select j.id, j.workflow, j.key, j.status, j.step_id, j.attempt,
    case
        when j.status in ('in_doubt', 'cancelled') then 'in doubt: a person must resolve it'
        when j.status = 'running' then case
            when exists (select from worker.workers r where r.name = j.worker and r.expires_at > now())
                then 'running on ' || j.worker
            else 'its worker is lost: the next worker rescues it' end
        when j.status <> 'waiting' and array['/', j.workflow || '/', j.workflow || '/' || j.step_id]
            && array(select concat(p.workflow, '/', p.step_id) from worker.paused_steps p) then 'paused'
        when j.status = 'waiting' and (j.memory -> 'children' ->> 'step_number')::integer = j.step_number
            and exists (select from worker.jobs c where c.parent_id = j.id and c.finished_at is null)
            then 'awaiting its child jobs'
        when j.status = 'waiting' and coalesce(j.run_at > now(), true) then 'awaiting a signal for ' || j.step_id
        when not exists (
            select from worker.workers r
            where r.ended_at is null and r.expires_at > now() and r.serves ? j.workflow
                and (j.version = 0 or r.serves -> j.workflow -> 'versions' @> to_jsonb(j.version))
                and (j.step_id is null or r.serves -> j.workflow -> 'steps' ? j.step_id)
        ) then 'no worker serves it'
        when j.limit_name is not null then 'over the limit ' || j.limit_name
        when j.doubt is not null then 'in doubt: its reconciler will ask'
        when j.status = 'scheduled' and j.attempt > 0 then 'awaiting a retry'
        when j.status = 'scheduled' then 'awaiting its time'
        else 'awaiting a free worker'
    end as reason,
    j.updated_at as since,
    case when j.status in ('scheduled', 'waiting') then j.run_at end as until
from worker.jobs j
where j.status = 'queued' or j.status = 'running' or j.status in ('scheduled', 'waiting', 'in_doubt')
    or j.doubt is not null;
comment on view worker.unfinished is 'Each unfinished or doubted job, why it is not running, and since when.';
